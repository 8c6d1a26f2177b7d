"""Qwen2 and Qwen2.5, whose q, k and v have biases, and Mistral, whose do not."""

from samewise.models.layers import (
    Attention,
    Decoder,
    Rope,
    Stage,
    gated_mlp,
    layer_window,
    pre_normed,
)
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    bias, window = scope.config["model_type"] == "qwen2", layer_window(scope, index)
    attention = Attention(scope / "self_attn", Rope(scope), bias=bias, window=window)
    return pre_normed(scope, attention, gated_mlp(scope / "mlp"))
