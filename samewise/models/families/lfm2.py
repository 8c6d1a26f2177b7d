"""LFM2: gated short convolutions between attention layers."""

from torch import Tensor

from samewise.models.layers import (
    Attention,
    Convolution,
    Decoder,
    Linear,
    Mixer,
    Pass,
    Residual,
    Rope,
    Stage,
    gated_mlp,
    layer_type,
)
from samewise.models.scope import Scope

RENAMES = {
    r"self_attn\.out_proj": "self_attn.o_proj",
    r"\.([qk])_layernorm": r".\1_norm",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


def build(root: Scope) -> Decoder:
    config = root.config
    width = config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if config["block_ffn_dim_multiplier"] is not None:
            width = int(config["block_ffn_dim_multiplier"] * width)
            width += -width % config["block_multiple_of"]
    root = root.using(intermediate_size=width, rms_norm_eps=config["norm_eps"], hidden_act="silu")
    return Decoder(root, layer, norm="embedding_norm")


def layer(scope: Scope, index: int) -> list[Stage]:
    mixer: Mixer
    if layer_type(scope, index, "conv", "full_attention") == "conv":
        mixer = GatedConvolution(scope / "conv")
    else:
        mixer = Attention(scope / "self_attn", Rope(scope), head_norms=True)
    mlp = gated_mlp(scope / "feed_forward")
    return [Residual(scope, "operator_norm", mixer), Residual(scope, "ffn_norm", mlp)]


class GatedConvolution:
    """out(c * conv(b * x))."""

    def __init__(self, scope: Scope) -> None:
        self.ops = scope.ops
        size, taps, bias = (
            scope.config[key] for key in ("hidden_size", "conv_L_cache", "conv_bias")
        )
        own = scope.share(size)
        parts = (
            scope.matrix("in_proj", 3 * size, rows=i * size + own, bias=bias) for i in range(3)
        )
        self.input = Linear(scope, *parts)
        self.conv = Convolution(scope / "conv", size, own, taps, bias, "identity")
        self.output = Linear(scope, scope.matrix("out_proj", size, columns=own, bias=bias))

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        b, c, x = self.input.split(x)
        mixed = self.conv(self.ops.gate(x, b, "identity"), run)
        return self.output(self.ops.gate(mixed, c, "identity"), residual)
