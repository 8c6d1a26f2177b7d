"""The DFlash draft network, for serving and for training.

Its cache holds a key and a value for each position that the target has run, made from the
target's hidden states. A block of the anchor and mask tokens attends to those and to itself, and
row j of the block proposes the token at its own position.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.contracts.dflash import DraftConfig
from samewise.models.base import Step
from samewise.models.layers import Attention, Linear, Pass, Rope, gated_mlp, pre_normed
from samewise.models.modules import Part
from samewise.models.scope import Scope


class DraftAttention(Attention):
    """Keys and values have a product of their own, which the context's rows use too."""

    def __init__(self, scope: Scope, **options: Any) -> None:
        bias = scope.config["attention_bias"]
        super().__init__(scope, Rope(scope), bias=bias, output_bias=bias, **options)
        self.key_value = Linear(scope, *self.key_value_parts(scope))

    def declare_cache(self, scope: Scope) -> int:
        # Even a sliding layer uses the target's full pages, so any cache hit restores the draft.
        size = self.head_size
        return scope.cache(TokenCache(len(self.kv_channels) // size, size, size))

    def input_parts(self, scope: Scope) -> list[Part]:
        return [self.query_part(scope)]

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        return self.output(self.attend([self.input(x), *self.key_value.split(x)], run), residual)

    def write_context(self, context: Tensor, run: Pass) -> None:
        k, v = self.key_value.split(context)
        self.write(None, k, v, run)


class DraftNetwork:
    def __init__(self, root: Scope, config: DraftConfig) -> None:
        self.ops, self.config, self.caches = root.ops, config, root.loader.caches
        hidden = root.config["hidden_size"]
        fc = root.matrix("fc", hidden, len(config.taps) * hidden, rows=root.share(hidden))
        self.fc = Linear(root, fc)
        self.hidden_norm = root.norm("hidden_norm")
        self.attentions, self.stages = [], []
        for index, layer in enumerate(config.layers):
            scope = root / "layers" / index
            attention = DraftAttention(
                scope / "self_attn", head_norms=True, window=layer.window, causal=layer.causal
            )
            self.attentions.append(attention)
            self.stages += pre_normed(scope, attention, gated_mlp(scope / "mlp"))
        self.norm = root.norm("norm")

    def write_context(self, step: Step, taps: Sequence[Tensor]) -> None:
        ops, run = self.ops, Pass(step)
        context = ops.norm(ops.all_gather(self.fc(ops.concat(taps))), self.hidden_norm)
        for attention in self.attentions:
            attention.write_context(context, run)

    def forward(self, step: Step, embedded: Tensor) -> Tensor:
        """Hidden states for the target's head."""
        run, x = Pass(step), embedded
        for stage in self.stages:
            x = stage(x, run)
        return self.ops.norm(x, self.norm)
