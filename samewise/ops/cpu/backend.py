"""The op contract, each op handed to its kernel."""

from collections.abc import Callable, Sequence

from torch import Tensor

from samewise.ops.base import Ops, OpsSettings, Program, Result
from samewise.ops.cpu import linear, rowwise
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.matrix import Matrix, by_column, pack_plain
from samewise.ops.cpu.memory import Arena
from samewise.ops.cpu.quantized import pack_quantized
from samewise.ops.specs import NO_ACTIVATION, Activation, Function, Norm
from samewise.ops.weights import Weight


class CpuOps(Ops):
    def __init__(self, settings: OpsSettings) -> None:
        super().__init__(settings)
        self.launcher = Launcher(settings.threads)
        self._arena = Arena()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Matrix:
        gated = activation.gated
        columns, depth = weight.values.shape[-2], weight.channels
        pack = pack_quantized if weight.scheme else pack_plain
        format, panels, operand_bytes = pack(weight, gated, self.settings.dtype, self._arena)
        bias, scale = by_column(bias, gated), by_column(scale, gated)
        width = columns // 2 if gated else columns
        return Matrix(format, panels, width, depth, operand_bytes, bias, scale, activation)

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

    def outside(self, fill: Callable[[Tensor, Tensor], None], x: Tensor, channels: int) -> Tensor:
        return self.launcher.outside(fill, x, channels)

    def bucket(self, rows: int) -> int:
        # Rows past the live ones cost neither time nor resident memory, so few sizes will do.
        return max(256, 1 << (rows - 1).bit_length())

    def record(self, function: Callable[[], Result], rows: Tensor, pool: str) -> Program[Result]:
        return self.launcher.record(function, rows, pool)


CpuOps.__abstractmethods__ = frozenset()  # until every op has landed
