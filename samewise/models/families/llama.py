"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from samewise.models.layers import Attention, Decoder, Rope, Stage, gated_mlp, pre_normed
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    bias = scope.config["attention_bias"]
    attention = Attention(scope / "self_attn", Rope(scope), bias=bias, output_bias=bias)
    return pre_normed(scope, attention, gated_mlp(scope / "mlp", bias=scope.config["mlp_bias"]))
