"""The layers that families are put together from.

A constructor declares weights and caches. A call uses nothing but ops and column slices, because
back ends record it once and replay the record.
"""

from samewise.models.layers.attention import Attention, WideNormAttention, layer_type, layer_window
from samewise.models.layers.blocks import Mixer, Pass, Residual, Stage, post_normed, pre_normed
from samewise.models.layers.decoder import Decoder, Embedding
from samewise.models.layers.experts import Experts, Mixture, biased_routing, gated_experts
from samewise.models.layers.latent import LatentAttention
from samewise.models.layers.linear import Linear
from samewise.models.layers.mlp import MLP, gated_mlp
from samewise.models.layers.recurrent import Convolution, GatedDelta, Mamba
from samewise.models.layers.rope import Rope

__all__ = [
    "MLP",
    "Attention",
    "Convolution",
    "Decoder",
    "Embedding",
    "Experts",
    "GatedDelta",
    "LatentAttention",
    "Linear",
    "Mamba",
    "Mixer",
    "Mixture",
    "Pass",
    "Residual",
    "Rope",
    "Stage",
    "WideNormAttention",
    "biased_routing",
    "gated_experts",
    "gated_mlp",
    "layer_type",
    "layer_window",
    "post_normed",
    "pre_normed",
]
