"""Gemma 4's text model.

Beyond Gemma 3 it may have wider heads in its full layers, last layers that read an earlier
layer's cache, experts beside the MLP, and an embedding for each layer.
"""

import re

import torch
from torch import Tensor

from samewise.models.families.gemma import decoder
from samewise.models.layers import (
    MLP,
    Attention,
    Decoder,
    Embedding,
    Linear,
    Pass,
    Residual,
    Rope,
    Stage,
    gated_experts,
    gated_mlp,
    layer_window,
)
from samewise.models.layers.decoder import vocabulary_part
from samewise.models.modules import Part
from samewise.models.scope import Scope
from samewise.ops.specs import Activation, Norm, Routing


def build(root: Scope) -> Decoder:
    root.require("use_bidirectional_attention", None, "vision")
    inputs = LayerInputs(root / "model") if root.config["hidden_size_per_layer_input"] else None
    overrides = {int(i): own for i, own in (root.config.get("per_layer_config") or {}).items()}
    caches: dict[str, int] = {}
    return decoder(
        root.using(per_layer_config=None),
        lambda scope, i: layer(scope.using(**overrides.get(i, {})), i, caches, inputs),
    )


def layer(
    scope: Scope, index: int, caches: dict[str, int], inputs: "LayerInputs | None"
) -> list[Stage]:
    """`caches` holds the latest cache of each layer type."""
    config, ops, kind = scope.config, scope.ops, scope.config["layer_types"][index]
    borrows = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    attention = NormedAttention(scope / "self_attn", index, caches[kind] if borrows else None)
    caches[kind] = attention.cache
    doubled = borrows and config["use_double_wide_mlp"]
    mlp = gated_mlp(scope / "mlp", config["intermediate_size"] * (2 if doubled else 1))
    stages: list[Stage] = [
        Residual(scope, "input_layernorm", attention, "post_attention_layernorm"),
        ExpertStage(scope, mlp)
        if config["enable_moe_block"]
        else Residual(scope, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
    ]
    if inputs:
        stages = [inputs.prepare, *stages, inputs.stage(scope, index)]
    if (scalar := float(scope.tensor("layer_scalar", 1))) != 1:
        stages.append(lambda x, run: ops.add(x, None, scalar))
    return stages


class NormedAttention(Attention):
    """Values are normalized too. A layer may have no `v_proj`, or borrow another's cache."""

    def __init__(self, scope: Scope, index: int, borrowed: int | None) -> None:
        config, window, self.borrowed = scope.config, layer_window(scope, index), borrowed
        self.projected = "k" if config["attention_k_eq_v"] and not window else "kv"
        rope, bias = Rope(scope, config["layer_types"][index]), config["attention_bias"]
        super().__init__(scope, rope, bias=bias, output_bias=bias, scale=1.0, window=window)
        self.q_norm = scope.norm("q_norm", self.head_size)
        self.v_norm = Norm(torch.ones_like(self.q_norm.weight), self.head_size, self.q_norm.eps)
        if borrowed is None:
            self.k_norm = scope.norm("k_norm", self.head_size)
        else:
            scope.loader.tensors.skip(re.escape(scope.prefix) + "[kv]_(proj|norm)")

    def declare_cache(self, scope: Scope) -> int:
        return super().declare_cache(scope) if self.borrowed is None else self.borrowed

    def input_parts(self, scope: Scope) -> list[Part]:
        names = self.projected if self.borrowed is None else ""
        return [self.query_part(scope), *self.key_value_parts(scope, names)]

    def attend(self, inputs: list[Tensor], run: Pass) -> Tensor:
        q, *own = inputs
        # Without `v_proj`, `own` is the key alone, which serves as the value too.
        k, v = (own[0], self.ops.norm(own[-1], self.v_norm)) if own else (None, None)
        return self.read(self.write(q, k, v, run), run)


class ExpertStage:
    """The MLP and the experts run side by side, each between norms of its own."""

    def __init__(self, scope: Scope, mlp: MLP) -> None:
        config, self.ops, self.mlp = scope.config, scope.ops, mlp
        count, hidden = config["num_experts"], config["hidden_size"]
        weight = scope.tensor("router.scale", hidden) * hidden**-0.5
        self.router_norm = Norm(weight, hidden, config["rms_norm_eps"])
        self.router = Linear(scope, scope.matrix("router.proj", count, role="gate"))
        scales = scope.tensor("router.per_expert_scale", count).cpu()[:, None]
        width, routing = config["moe_intermediate_size"], Routing(config["top_k_experts"])
        self.experts = gated_experts(scope, count, width, routing, scales)
        self.before = [scope.norm(f"pre_feedforward_layernorm{end}") for end in ("", "_2")]
        self.after = [scope.norm(f"post_feedforward_layernorm{end}") for end in ("_1", "_2", "")]

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        ops = self.ops
        logits = self.router(ops.norm(x, self.router_norm), float32=True)
        dense = ops.all_reduce(self.mlp(ops.norm(x, self.before[0]), run, None))
        sparse = ops.all_reduce(self.experts(ops.norm(x, self.before[1]), logits, None))
        both = ops.norm(sparse, self.after[1], ops.norm(dense, self.after[0]))
        return ops.norm(both, self.after[2], x)


class LayerInputs:
    """A short vector for each token and layer, which gates a last update in that layer."""

    def __init__(self, scope: Scope) -> None:
        config, self.ops = scope.config, scope.ops
        scope.require("vocab_size_per_layer_input", config["vocab_size"])
        self.size = config["hidden_size_per_layer_input"]
        width = self.size * config["num_hidden_layers"]
        table = vocabulary_part(scope, "embed_tokens_per_layer", "embedding", width)
        # The sum of the two terms is scaled by sqrt(1/2), which is folded into each.
        self.embedding = Embedding(Linear(scope, table), (self.size / 2) ** 0.5)
        projection = scope.matrix("per_layer_model_projection", width)
        self.projection = Linear(scope, projection.scaled(config["hidden_size"] ** -0.5))
        norm = scope.norm("per_layer_projection_norm", self.size)
        self.norm = Norm(norm.weight * 0.5**0.5, norm.group, norm.eps)

    def prepare(self, x: Tensor, run: Pass) -> Tensor:
        """Compute every layer's input from that of the first."""
        tokens = run.step.batch.tokens
        run.once(self, lambda: self.ops.norm(self.projection(x), self.norm, self.embedding(tokens)))
        return x

    def stage(self, scope: Scope, index: int) -> Stage:
        ops, hidden = self.ops, scope.config["hidden_size"]
        activation = Activation(scope.function())
        gate = Linear(scope, scope.matrix("per_layer_input_gate", self.size), activation=activation)
        output = Linear(scope, scope.matrix("per_layer_projection", hidden, self.size))
        norm = scope.norm("post_per_layer_input_norm")

        def update(x: Tensor, run: Pass) -> Tensor:
            own = run.shared[self][:, index * self.size : (index + 1) * self.size]
            return ops.norm(output(ops.gate(gate(x), own, "identity")), norm, x)

        return update
