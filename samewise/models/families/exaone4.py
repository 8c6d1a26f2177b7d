"""EXAONE 4: norms after the sublayers only. Among window layers, a full one has no positions."""

from samewise.models.layers import (
    Attention,
    Decoder,
    Rope,
    Stage,
    gated_mlp,
    layer_window,
    post_normed,
)
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    window = layer_window(scope, index)
    rope = Rope(scope) if window or scope.config["sliding_window"] is None else None
    attention = Attention(scope / "self_attn", rope, head_norms=True, window=window)
    return post_normed(scope, attention, gated_mlp(scope / "mlp"))
