"""The op contract: everything that a model may compute with.

An activation is a `[rows, channels]` tensor whose channels are adjacent in memory, so a slice of
columns is one too. Heads lie side by side along the channels. The back end chooses each result's
float dtype, and its ops accept any that it produces. Ops never change their inputs.

On an invariant back end, a row's bits depend on that row and its sequence's history alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.batch import Batch, Sampled, SamplingBatch, StateSpans
from samewise.ops.ranks import Ranks
from samewise.ops.specs import (
    NO_ACTIVATION,
    Activation,
    Attention,
    Decay,
    Function,
    Norm,
    PagedCache,
    Routing,
)
from samewise.ops.weights import Weight

Matrix = Any  # whatever the back end's `pack` returns
Result = TypeVar("Result")


@dataclass(frozen=True)
class OpsSettings:
    device: torch.device
    dtype: torch.dtype  # of weights and of the operands of matrix products
    kv_dtype: torch.dtype  # `dtype`, or float8_e4m3fn (unscaled, saturating)
    threads: int = 1
    deterministic: bool = True
    graphs: bool = True
    ranks: Ranks = Ranks()  # noqa: RUF009 (frozen)


class Ops(ABC):
    def __init__(self, settings: OpsSettings) -> None:
        self.settings = settings
        self.ranks = settings.ranks

    # Storage

    @abstractmethod
    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Matrix:
        """Move a host matrix or stack to the device, as activation((x W' + bias) * scale).

        `bias` and `scale` are float32 `[..., N]`. Plain values may come in any float dtype.
        """

    @abstractmethod
    def new_cache(self, declared: TokenCache, pages: int, page_size: int) -> PagedCache:
        """Uninitialized storage; `pages` counts the null page."""

    # Row by row

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0, first: int = 0) -> Tensor:
        """Row `token - first` of the table's weight times `scale`, or zeros if it has none.

        The table's own bias, scale and activation do not apply, so a tied head can share it.
        """

    @abstractmethod
    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, float32: bool = False
    ) -> Tensor:
        """The packed product, plus `residual`. `float32` keeps the result unrounded."""

    @abstractmethod
    def linear_per_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """`[T, E * K]` to `[T, E * N]`: each head through its own matrix."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The normalized `x`, plus `residual`."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, function: Function) -> Tensor:
        """x * function(gate), for identity, silu, sigmoid or gelu_tanh. `gate` may be `[T, 1]`."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        """(x + y) * scale."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        """Join the parts' channels, head by head."""

    # Attention

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        """Float32 `[T, 2 F]`: the cosines, then the sines, of position * frequency, scaled."""

    @abstractmethod
    def rotate_and_cache(
        self,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        angles: Tensor | None,
        cache: PagedCache,
        batch: Batch,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> Tensor | None:
        """Normalize and rotate each head of q and k, store k and v, and return q.

        A norm spans one head. Channel i < F of a head turns with channel i + F; those from 2 F on
        stay. Without `k` nothing is stored (the layer reads another's cache); `v` is None with
        `value_in_key`.
        """

    @abstractmethod
    def attention(self, q: Tensor, cache: PagedCache, batch: Batch, spec: Attention) -> Tensor:
        """`[T, heads * value_size]`, reading every key from the cache, the new ones too."""

    # Recurrent layers. `states` is float32 `[slots, *shape]`, and a slot's layout is the back
    # end's own, except that all zeros is the empty state.

    @abstractmethod
    def short_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        function: Function,
        states: Tensor,
        spans: StateSpans,
    ) -> Tensor:
        """Causal depthwise convolution, then identity or silu.

        `weight` is `[width, C]`, oldest tap first. The state's shape is `(width - 1, C)`.
        """

    @abstractmethod
    def gated_delta(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        states: Tensor,
        spans: StateSpans,
    ) -> Tensor:
        """The gated delta rule. The state's shape is `(value heads, key size, value size)`.

        q and k are scaled by 1 / sqrt(sum of squares + 1e-6), and q by key size ** -0.5 too.
        Then S *= decay; S += k (sigmoid(beta) * (v - S'k))'; out = S'q. Consecutive value heads
        share a key head.
        """

    @abstractmethod
    def mamba2(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        skip: Tensor,
        decay: Decay,
        states: Tensor,
        spans: StateSpans,
    ) -> Tensor:
        """The Mamba-2 scan. The state's shape is `(heads, state size, head size)`.

        S = decay * S + b (dt * x)'; out = S'c + skip * x. Consecutive heads share a b and a c.
        """

    # Experts

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Int32 experts and float32 weights, both `[T, top_k]`, best first."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The sum of weight * down(up(x)) over the chosen experts in order, plus `residual`."""

    # Sampling

    @abstractmethod
    def sample(self, logits: Tensor, picks: SamplingBatch) -> Sampled:
        """Choose a token for each row of float32 logits, as `reference.sampling` defines it."""

    # Across ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, added in rank order."""
        if self.ranks.size == 1:
            return x
        return self.outside(self.ranks.all_reduce, x, x.shape[1])

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's channels side by side."""
        if self.ranks.size == 1:
            return x
        return self.outside(self.ranks.all_gather, x, x.shape[1] * self.ranks.size)

    def outside(self, fill: Callable[[Tensor, Tensor], None], x: Tensor, channels: int) -> Tensor:
        """Run torch code between kernels: `fill(x, out)` on the live rows, on each replay too."""
        out = x.new_empty(len(x), channels)
        fill(x, out)
        return out

    # Record and replay

    def bucket(self, rows: int) -> int:
        """The row capacity of the program that serves `rows` live rows. It never decreases."""
        return rows

    def begin_step(self, batch: Batch, host: Batch) -> None:  # noqa: B027 (optional hook)
        """Plan a step before its program runs. `host` is a copy of `batch` in host memory."""

    def record(self, function: Callable[[], Result], rows: Tensor, pool: str) -> "Program[Result]":
        """Prepare to run `function`, whose activations all have the same number of rows.

        Only the first `rows[0]` of them count on a run. Recording itself changes no cache or
        state. Programs of one `pool` share memory: running one voids the others' results.
        """
        return Program(function)


class Program(Generic[Result]):
    """Runs its function afresh each time. Back ends that replay kernels override `run`."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self.function = function

    def run(self) -> Result:
        return self.function()
