"""OLMo 2: norms after the sublayers only, and q and k normalized across heads."""

from samewise.models.layers import Decoder, Rope, Stage, WideNormAttention, gated_mlp, post_normed
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    bias = scope.config["attention_bias"]
    attention = WideNormAttention(scope / "self_attn", Rope(scope), bias=bias, output_bias=bias)
    return post_normed(scope, attention, gated_mlp(scope / "mlp"))
