"""The op contract, each op handed to its kernel."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.base import Ops, OpsSettings, Program, Result
from samewise.ops.batch import Batch, Sampled, SamplingBatch, StateSpans
from samewise.ops.cpu import convolution, experts, linear, recurrence, rowwise
from samewise.ops.cpu.attention import attention
from samewise.ops.cpu.cache import new_cache, rotate_and_cache
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.matrix import Matrix, by_column
from samewise.ops.cpu.memory import Arena
from samewise.ops.cpu.quantized import pack_quantized
from samewise.ops.cpu.residency import Residency
from samewise.ops.cpu.routing import route
from samewise.ops.cpu.sampling import sample
from samewise.ops.cpu.slimming import pack_unquantized
from samewise.ops.cpu.tile import ELEMENTS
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


class CpuOps(Ops):
    def __init__(self, settings: OpsSettings) -> None:
        super().__init__(settings)
        self.launcher = Launcher(settings.threads)
        self._arena = Arena()
        self._cached = ELEMENTS[settings.dtype, settings.kv_dtype]
        self._full_pool, self._window_pool = Residency(self.launcher), Residency(self.launcher)

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Matrix:
        gated = activation.gated
        columns, depth = weight.values.shape[-2], weight.channels
        unquantized = partial(pack_unquantized, launcher=self.launcher)
        pack = pack_quantized if weight.scheme else unquantized
        format, panels, operand_bytes = pack(weight, gated, self.settings.dtype, self._arena)
        bias, scale = by_column(bias, gated), by_column(scale, gated)
        width = columns // 2 if gated else columns
        return Matrix(format, panels, width, depth, operand_bytes, bias, scale, activation)

    def new_cache(self, declared: TokenCache, pages: int, page_size: int) -> PagedCache:
        cache = new_cache(declared, pages, page_size, self._cached)
        (self._window_pool if declared.window else self._full_pool).add(cache)
        return cache

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0, first: int = 0) -> Tensor:
        return linear.embed(self.launcher, tokens, table, scale, first)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, float32: bool = False
    ) -> Tensor:
        out = self.launcher.empty(len(x), len(matrix.panels) * matrix.width)
        return linear.multiply(self.launcher, x, matrix, out, residual)

    def linear_per_head(self, x: Tensor, stack: Matrix) -> Tensor:
        return self.linear(x, stack)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rowwise.norm(self.launcher, x, norm, residual)

    def gate(self, x: Tensor, gate: Tensor, function: Function) -> Tensor:
        return rowwise.combine(self.launcher, x, gate=gate, function=function)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return rowwise.combine(self.launcher, x, addend=y, scale=scale)

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return rowwise.concat(self.launcher, parts, heads)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        return rowwise.angles(self.launcher, positions, frequencies, scale)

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
        norms = q_norm, k_norm
        return rotate_and_cache(self.launcher, self._cached, (q, k, v), angles, cache, batch, norms)

    def attention(self, q: Tensor, cache: PagedCache, batch: Batch, spec: Attention) -> Tensor:
        return attention(self.launcher, self._cached, q, cache, batch, spec)

    def sample(self, logits: Tensor, picks: SamplingBatch) -> Sampled:
        return sample(self.launcher, logits, picks)

    def short_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        function: Function,
        states: Tensor,
        spans: StateSpans,
    ) -> Tensor:
        return convolution.short_conv(self.launcher, x, weight, bias, function, states, spans)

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
        return recurrence.scan(self.launcher, q, k, v, dt, decay, states, spans, beta=beta)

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
        return recurrence.scan(self.launcher, c, b, x, dt, decay, states, spans, skip=skip)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(self.launcher, logits, routing)

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        return experts.experts(self.launcher, x, up, down, chosen, weights, residual)

    def outside(self, fill: Callable[[Tensor, Tensor], None], x: Tensor, channels: int) -> Tensor:
        return self.launcher.outside(fill, x, channels)

    def bucket(self, rows: int) -> int:
        # Rows past the live ones cost neither time nor resident memory, so few sizes will do.
        return max(256, 1 << (rows - 1).bit_length())

    def begin_step(self, batch: Batch, host: Batch) -> None:
        self._full_pool.reach(host.full.slots)
        self._window_pool.reach(host.window.slots)

    def record(self, function: Callable[[], Result], rows: Tensor, pool: str) -> Program[Result]:
        return self.launcher.record(function, rows, pool)
