"""Attention with a key and a value for each group of heads."""

from typing import Any

from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.models.layers.blocks import Pass
from samewise.models.layers.linear import Linear
from samewise.models.layers.norms import WideNorm
from samewise.models.layers.rope import Rope, head_size
from samewise.models.modules import Part
from samewise.models.scope import Scope, unsupported
from samewise.ops import specs


class Attention:
    """`bias` is that of q, k and v. Variants override `input_parts` and `attend`."""

    def __init__(
        self,
        scope: Scope,
        rope: Rope | None,
        *,
        bias: bool = False,
        output_bias: bool = False,
        output_scale: float = 1.0,
        head_norms: bool = False,
        scale: float | None = None,
        window: int | None = None,
        causal: bool = True,
        soft_cap: float | None = None,
        sinks: bool = False,
    ) -> None:
        self.ops, self.rope, self.bias = scope.ops, rope, bias
        heads, kv_heads = (scope.config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        self.head_size = size = head_size(scope.config)
        self.width, self.kv_width = heads * size, kv_heads * size
        self.channels = scope.share(heads, size)
        self.kv_channels = scope.share(kv_heads, size, copied=True)
        self.spec = specs.Attention(
            heads=len(self.channels) // size,
            scale=size**-0.5 if scale is None else scale,
            window=window,
            causal=causal,
            soft_cap=soft_cap,
            sinks=scope.tensor("sinks", heads)[scope.share(heads)] if sinks else None,
        )
        self.cache = self.declare_cache(scope)
        self.input = Linear(scope, *self.input_parts(scope))
        self.q_norm = scope.norm("q_norm", size) if head_norms else None
        self.k_norm = scope.norm("k_norm", size) if head_norms else None
        hidden = scope.config["hidden_size"]
        output = scope.matrix("o_proj", hidden, self.width, columns=self.channels, bias=output_bias)
        self.output = Linear(scope, output.scaled(output_scale))

    def declare_cache(self, scope: Scope) -> int:
        size = self.head_size
        return scope.cache(TokenCache(len(self.kv_channels) // size, size, size, self.spec.window))

    def input_parts(self, scope: Scope) -> list[Part]:
        return [self.query_part(scope), *self.key_value_parts(scope)]

    def query_part(self, scope: Scope) -> Part:
        return scope.matrix("q_proj", self.width, rows=self.channels, bias=self.bias)

    def key_value_parts(self, scope: Scope, names: str = "kv") -> list[Part]:
        return [
            scope.matrix(f"{name}_proj", self.kv_width, rows=self.kv_channels, bias=self.bias)
            for name in names
        ]

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        return self.output(self.attend(self.input.split(x), run), residual)

    def attend(self, inputs: list[Tensor], run: Pass) -> Tensor:
        """From the outputs of `input_parts` to the input of `o_proj`."""
        q, k, v = inputs
        return self.read(self.write(q, k, v, run), run)

    def write(
        self, q: Tensor | None, k: Tensor | None, v: Tensor | None, run: Pass
    ) -> Tensor | None:
        """Cache k and v, and return q as `read` takes it."""
        angles = self.rope.angles(run) if self.rope else None
        cache, batch = run.step.storage[self.cache], run.step.batch
        return self.ops.rotate_and_cache(q, k, v, angles, cache, batch, self.q_norm, self.k_norm)

    def read(self, q: Tensor | None, run: Pass) -> Tensor:
        assert q is not None
        return self.ops.attention(q, run.step.storage[self.cache], run.step.batch, self.spec)


class WideNormAttention(Attention):
    """q and k are each normalized across all their heads at once."""

    def __init__(self, scope: Scope, rope: Rope, **options: Any) -> None:
        super().__init__(scope, rope, **options)
        self.wide_q_norm = WideNorm(scope, "q_norm", self.width, self.channels)
        self.wide_k_norm = WideNorm(scope, "k_norm", self.kv_width, self.kv_channels)

    def attend(self, inputs: list[Tensor], run: Pass) -> Tensor:
        q, k, v = inputs
        return super().attend([self.wide_q_norm(q), self.wide_k_norm(k), v], run)


def layer_type(scope: Scope, index: int, *implemented: str) -> str:
    kind = scope.config["layer_types"][index]
    if kind not in implemented:
        raise unsupported(f"layer_types[{index}]", kind, implemented)
    return kind


def layer_window(scope: Scope, index: int) -> int | None:
    """The window of a layer. Without `layer_types`, every layer has the config's."""
    window = scope.config.get("sliding_window")
    if not scope.config.get("layer_types"):
        return window
    kind = layer_type(scope, index, "full_attention", "sliding_attention")
    return window if kind == "sliding_attention" else None
