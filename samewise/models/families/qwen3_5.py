"""Qwen3.5, dense and with experts, and Qwen3-Next: gated delta layers between gated attention."""

from dataclasses import replace

import torch
from torch import Tensor

from samewise.models.families.qwen3 import sparse_experts
from samewise.models.layers import (
    Attention,
    Decoder,
    Experts,
    GatedDelta,
    Linear,
    Mixer,
    Pass,
    Rope,
    Stage,
    gated_mlp,
    layer_type,
    pre_normed,
)
from samewise.models.modules import Part
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    if root.config["model_type"] != "qwen3_next":
        # Qwen3.5 ignores these keys, whatever its config says.
        root = root.using(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=())
    return Decoder(replace(root, norm_offset=1.0), layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    mixer: Mixer
    if layer_type(scope, index, "linear_attention", "full_attention") == "linear_attention":
        grouped = scope.config["model_type"] == "qwen3_next"
        mixer = (GroupedGatedDelta if grouped else GatedDelta)(scope / "linear_attn")
    else:
        bias, rope = scope.config["attention_bias"], Rope(scope, partial=True)
        mixer = GatedAttention(
            scope / "self_attn", rope, bias=bias, output_bias=bias, head_norms=True
        )
    experts = sparse_experts(scope / "mlp", index)
    mlp = GatedMixture(scope / "mlp", experts) if experts else gated_mlp(scope / "mlp")
    return pre_normed(scope, mixer, mlp)


class GatedAttention(Attention):
    """`q_proj` holds each head's query, then a gate on its output."""

    def input_parts(self, scope: Scope) -> list[Part]:
        rows = torch.arange(2 * self.width).view(-1, 2, self.head_size).unbind(1)
        query, gate = (
            scope.matrix(
                "q_proj", 2 * self.width, rows=half.flatten()[self.channels], bias=self.bias
            )
            for half in rows
        )
        return [query, *self.key_value_parts(scope), gate]

    def attend(self, inputs: list[Tensor], run: Pass) -> Tensor:
        *qkv, gate = inputs
        return self.ops.gate(super().attend(qkv, run), gate, "sigmoid")


class GroupedGatedDelta(GatedDelta):
    """Qwen3-Next stores the input projections key head by key head."""

    def input_parts(self, scope: Scope) -> list[Part]:
        groups = scope.config["linear_num_key_heads"]
        key, value = self.key_width // groups, self.value_width // groups
        size = self.qkv_width + self.value_width
        grouped = torch.arange(size).view(groups, -1).split([key, key, value, value], dim=1)
        *qkv, gate = (rows.flatten() for rows in grouped)
        steering = torch.arange(2 * self.heads).view(groups, 2, -1).unbind(1)
        return [
            scope.matrix("in_proj_qkvz", size, rows=torch.cat(qkv)[self.qkv]),
            scope.matrix("in_proj_qkvz", size, rows=gate[self.values]),
            *(
                scope.matrix(
                    "in_proj_ba", 2 * self.heads, rows=rows.flatten()[self.own_heads], role="gate"
                )
                for rows in steering
            ),
        ]


class GatedMixture:
    """Experts beside a shared one that has a gate of its own."""

    def __init__(self, scope: Scope, experts: Experts) -> None:
        self.ops, self.experts = scope.ops, experts
        self.gates = Linear(
            scope,
            scope.matrix("gate", scope.config["num_experts"], role="gate"),
            scope.matrix("shared_expert_gate", 1, role="gate"),
        )
        width = scope.config["shared_expert_intermediate_size"]
        self.shared = gated_mlp(scope / "shared_expert", width)

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        logits, gate = self.gates.split(x, float32=True)
        shared = self.shared.down(self.ops.gate(self.shared.up(x), gate, "sigmoid"), residual)
        return self.experts(x, logits, shared)
