"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from samewise.models.layers import (
    MLP,
    Attention,
    Decoder,
    Experts,
    Linear,
    Mamba,
    Mixer,
    Mixture,
    Pass,
    Residual,
    Stage,
    biased_routing,
    layer_type,
)
from samewise.models.layers.experts import expert_part
from samewise.models.scope import Scope
from samewise.ops.specs import Activation

RENAMES = {r"^backbone\.": "model.", r"^model\.embeddings?\.": "model.embed_tokens."}


def build(root: Scope) -> Decoder:
    config = root.config
    root.require("sliding_window", None)
    root = root.using(  # its keys, under the names that the shared layers read
        layer_types=config["layers_block_type"],
        num_hidden_layers=len(config["layers_block_type"]),
        rms_norm_eps=config["layer_norm_epsilon"],
        tie_word_embeddings=False,
        hidden_act=config["mamba_hidden_act"],
        mamba_n_heads=config["mamba_num_heads"],
        mamba_d_head=config["mamba_head_dim"],
        mamba_n_groups=config["n_groups"],
        mamba_d_state=config["ssm_state_size"],
        mamba_d_conv=config["conv_kernel"],
        mamba_conv_bias=config["use_conv_bias"],
        mamba_proj_bias=config["use_bias"],
    )
    return Decoder(root, layer, norm="norm_f")


def layer(scope: Scope, index: int) -> list[Stage]:
    mixer = MIXERS[layer_type(scope, index, *MIXERS)](scope / "mixer")
    return [Residual(scope, "norm", mixer)]


def plain_mlp(scope: Scope, width: int) -> MLP:
    own, bias = scope.share_width(width), scope.config["mlp_bias"]
    up = scope.matrix("up_proj", width, rows=own, bias=bias)
    down = scope.matrix("down_proj", scope.config["hidden_size"], width, columns=own, bias=bias)
    activation = Activation(scope.function("mlp_hidden_act"))
    return MLP(Linear(scope, up, activation=activation), Linear(scope, down))


def mixture(scope: Scope) -> Mixer:
    config = scope.config
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    size, own = config["moe_latent_size"] or config["hidden_size"], scope.share_width(width)
    activation = Activation(scope.function("mlp_hidden_act"))
    up = expert_part(scope, "up_proj", (count, width, size), rows=own)
    down = expert_part(scope, "down_proj", (count, size, width), columns=own)
    routing = biased_routing(scope)
    experts = Experts(Linear(scope, up, activation=activation), Linear(scope, down), routing)
    shared = plain_mlp(scope / "shared_experts", config["moe_shared_expert_intermediate_size"])
    return (LatentMixture if config["moe_latent_size"] else Mixture)(scope, experts, shared)


class LatentMixture(Mixture):
    """The experts work on a narrower copy of the hidden state."""

    def __init__(self, scope: Scope, experts: Experts, shared: MLP) -> None:
        super().__init__(scope, experts, shared)
        hidden, size = scope.config["hidden_size"], scope.config["moe_latent_size"]
        bias = scope.config["mlp_bias"]
        self.narrow = Linear(scope, scope.matrix("fc1_latent_proj", size, bias=bias))
        # Every rank widens its own term of the sum, so this counts as a share of columns.
        widen = scope.matrix("fc2_latent_proj", hidden, size, columns=torch.arange(size), bias=bias)
        self.widen = Linear(scope, widen)

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        assert self.shared
        routed = self.experts(self.narrow(x), self.router(x, float32=True), None)
        return self.widen(routed, self.shared(x, run, residual))


MIXERS: dict[str, Callable[[Scope], Mixer]] = {
    "linear_attention": lambda scope: Mamba(scope, output_bias=scope.config["use_bias"]),
    "full_attention": lambda scope: Attention(scope, None),
    "mlp": lambda scope: plain_mlp(scope, scope.config["intermediate_size"]),
    "moe": mixture,
}
