"""Falcon-H1: attention and Mamba-2 side by side, with a multiplier on nearly every product."""

from torch import Tensor

from samewise.models.layers import Attention, Decoder, Mamba, Pass, Residual, Rope, Stage, gated_mlp
from samewise.models.modules import Part
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    return Decoder(
        root,
        layer,
        norm="final_layernorm",
        embedding_scale=root.config["embedding_multiplier"],
        logit_scale=root.config["lm_head_multiplier"],
    )


def layer(scope: Scope, index: int) -> list[Stage]:
    config = scope.config
    attention = ScaledAttention(
        scope / "self_attn",
        Rope(scope),
        bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        output_scale=config["attention_out_multiplier"],
    )
    mamba = Mamba(
        scope / "mamba",
        output_bias=config["projectors_bias"],
        norm=config["mamba_rms_norm"],
        norm_before_gate=config["mamba_norm_before_gate"],
        input_scale=config["ssm_in_multiplier"],
        multipliers=config["ssm_multipliers"],
        output_scale=config["ssm_out_multiplier"],
    )
    gate, down = config["mlp_multipliers"]
    mlp = gated_mlp(
        scope / "feed_forward", bias=config["mlp_bias"], gate_scale=gate, output_scale=down
    )

    def both(x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        return attention(x, run, mamba(x, run, residual))

    return [Residual(scope, "input_layernorm", both), Residual(scope, "pre_ff_layernorm", mlp)]


class ScaledAttention(Attention):
    def input_parts(self, scope: Scope) -> list[Part]:
        q, k, v = super().input_parts(scope)
        before, key = scope.config["attention_in_multiplier"], scope.config["key_multiplier"]
        return [q.scaled(1.0, before), k.scaled(key, before), v.scaled(1.0, before)]
