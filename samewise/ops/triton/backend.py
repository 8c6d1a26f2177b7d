"""The op contract on the Triton kernels. Activations have the model's dtype."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.base import Ops, OpsSettings, Program, Result
from samewise.ops.batch import Batch
from samewise.ops.specs import NO_ACTIVATION, Activation, Attention, Function, Norm, PagedCache
from samewise.ops.triton import (
    attention,
    convolution,
    experts,
    graphs,
    matmul,
    quantized,
    recurrence,
    rotary,
    routing,
    rows,
    sampling,
    tiles,
)
from samewise.ops.triton.attention_plan import Geometry, Plan
from samewise.ops.triton.matmul import Matrix
from samewise.ops.weights import Weight


class StepPlanner(Protocol):
    def fill(self, host: Batch) -> None: ...


Planner = TypeVar("Planner", bound=StepPlanner)


class TritonOps(Ops):
    short_conv = staticmethod(convolution.short_conv)
    gated_delta = staticmethod(recurrence.gated_delta)
    mamba2 = staticmethod(recurrence.mamba2)
    route = staticmethod(routing.route)
    sample = staticmethod(sampling.sample)
    bucket = staticmethod(graphs.bucket)
    max_graph_rows = 1024  # a larger step runs for longer than Python takes to launch it

    def __init__(self, settings: OpsSettings) -> None:
        super().__init__(settings)
        self.dtype = settings.dtype
        self._live_rows: Tensor | None = None  # of the program that is running
        self._step: tuple[Batch, Batch] | None = None  # the latest batch, and its host copy
        self._pools: dict[str, Any] = defaultdict(torch.cuda.graph_pool_handle)
        self._planners: WeakKeyDictionary[Batch, dict[Hashable, StepPlanner]] = WeakKeyDictionary()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Matrix:
        return matmul.pack(weight, bias, scale, activation, self.settings.device, self.dtype)

    def new_cache(self, declared: TokenCache, pages: int, page_size: int) -> PagedCache:
        # FP8 is kept as bytes, since Triton has no such type before SM 89.
        dtype = self.dtype if self.settings.kv_dtype == self.dtype else torch.uint8

        def storage(size: int) -> Tensor:
            shape = (pages, declared.heads, page_size, size)
            return torch.empty(shape, dtype=dtype, device=self.settings.device)

        values = None if declared.value_in_key else storage(declared.value_size)
        return PagedCache(declared, page_size, storage(declared.key_size), values)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0, first: int = 0) -> Tensor:
        if table.weight.scheme:
            return quantized.embed(tokens, table.weight, scale, first, self.dtype)
        return rows.embed(tokens, table, scale, first, self.dtype)

    def operand(self, x: Tensor) -> Tensor:
        """`x` in the model's dtype."""
        return x if x.dtype == self.dtype else self.add(x, None)

    def _product_tile(self, count: int, columns: int) -> tiles.ProductTile:
        return tiles.product_tile(count, columns, self.dtype, self.settings.deterministic)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, float32: bool = False
    ) -> Tensor:
        x, dtype = self.operand(x), torch.float32 if float32 else self.dtype
        if not self.settings.deterministic and matmul.cublas_is_faster(x, matrix, residual, dtype):
            return matmul.cublas(x, matrix, residual, dtype)
        return matmul.matmul(x, matrix, self._product_tile(len(x), matrix.columns), dtype, residual)

    def linear_per_head(self, x: Tensor, stack: Matrix) -> Tensor:
        tile = self._product_tile(len(x), len(stack.weight.values) * stack.columns)
        return matmul.matmul(self.operand(x), stack, tile, self.dtype)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rows.norm(x, norm, residual, self.dtype)

    def gate(self, x: Tensor, gate: Tensor, function: Function) -> Tensor:
        return rows.gate(x, gate, function, self.dtype)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return rows.add(x, y, scale, self.dtype)

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return rows.concat(parts, heads, self.dtype)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        return rotary.angles(positions, frequencies, scale)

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
        slots = (batch.window if cache.declared.window else batch.full).slots
        return rotary.rotate_and_cache(q, k, v, angles, cache, slots, q_norm, k_norm, self.dtype)

    def attention(self, q: Tensor, cache: PagedCache, batch: Batch, spec: Attention) -> Tensor:
        declared = cache.declared
        few, many = tiles.attention_tiles(
            declared.key_size, self.dtype, self.settings.deterministic
        )
        geometry = Geometry(
            spec.heads, declared.heads, declared.value_size, spec.window, spec.causal,
            few.queries, many.queries,
        )  # fmt: skip
        plan = self.planner(batch, geometry, lambda: Plan(geometry, batch))
        pages = (batch.window if declared.window else batch.full).pages
        return attention.attention(self.operand(q), cache, pages, spec, plan, (few, many))

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        sizes = len(x), chosen.shape[1], len(up.weight.values), min(up.columns, down.columns)
        tile = tiles.expert_tile(*sizes, self.dtype, self.settings.deterministic)
        x, live = self.operand(x), self._live_rows
        return experts.experts(x, up, down, chosen, weights, residual, live, tile)

    def planner(self, batch: Batch, key: Hashable, create: Callable[[], Planner]) -> Planner:
        """What the layers that share `key` have planned for this step, and will for later ones."""
        assert self._step is not None and self._step[0] is batch, "begin_step comes first"
        planners = self._planners.setdefault(batch, {})
        if key not in planners:
            planners[key] = create()
            planners[key].fill(self._step[1])
        return cast(Planner, planners[key])

    def begin_step(self, batch: Batch, host: Batch) -> None:
        self._step = batch, host
        for planner in self._planners.get(batch, {}).values():
            planner.fill(host)

    def record(self, function: Callable[[], Result], rows: Tensor, pool: str) -> Program[Result]:
        def run() -> Result:
            self._live_rows = rows
            try:
                return function()
            finally:
                self._live_rows = None

        # The head and the sampler count rows of their own, and belong to no batch.
        batch = self._step[0] if self._step and self._step[0].rows is rows else None
        return graphs.capture(run, self._pools[pool]) if self.is_graphed(batch) else Program(run)

    def is_graphed(self, batch: Batch | None) -> bool:
        small = batch is None or len(batch.tokens) <= self.max_graph_rows
        return self.settings.graphs and self.settings.device.type == "cuda" and small
