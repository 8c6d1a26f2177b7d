"""Matrix products."""

import torch
from torch import Tensor

from samewise.contracts.errors import ConfigError
from samewise.models.loader import Fused
from samewise.models.modules import Part
from samewise.models.scope import Scope
from samewise.ops.base import Matrix
from samewise.ops.specs import NO_ACTIVATION, Activation
from samewise.ops.weights import Weight


class Linear:
    """Matrices that read the same input, run as one product where their formats agree."""

    def __init__(self, scope: Scope, *parts: Part, activation: Activation = NO_ACTIVATION) -> None:
        self.ops = scope.ops
        self.parts = parts
        self.activation = activation
        self.matrices: list[Matrix] = []
        self.widths: list[list[int]] = []  # of the parts in each of `matrices`
        scope.loader.products.append(self)

    def pack(self, fused: list[Fused]) -> None:
        if len(fused) > 1 and self.activation.gated:
            names = " and ".join(part.module.name for part in self.parts)
            raise ConfigError(f"{names} run as one product, so they need the same scheme.")
        self.widths = [[len(part.rows) for part in parts] for parts, _ in fused]
        self.matrices = [
            self.ops.pack(
                weight,
                _join([part.bias for part in parts], widths, weight, 0.0),
                _join([part.scale for part in parts], widths, weight, 1.0),
                self.activation,
            )
            for (parts, weight), widths in zip(fused, self.widths, strict=True)
        ]

    @property
    def matrix(self) -> Matrix:
        (matrix,) = self.matrices
        return matrix

    def __call__(self, x: Tensor, residual: Tensor | None = None, float32: bool = False) -> Tensor:
        return self.ops.linear(x, self.matrix, residual, float32)

    def split(self, x: Tensor, float32: bool = False) -> list[Tensor]:
        """Each part's outputs."""
        return [
            columns
            for matrix, widths in zip(self.matrices, self.widths, strict=True)
            for columns in split(self.ops.linear(x, matrix, None, float32), *widths)
        ]


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Consecutive slices of columns."""
    return [x[:, sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]


def _join(
    vectors: list[Tensor | None], widths: list[int], weight: Weight, neutral: float
) -> Tensor | None:
    """The parts' biases or scales side by side, with `neutral` for a part that has none."""
    if all(vector is None for vector in vectors):
        return None
    stack = weight.values.shape[:-2]
    filled = (torch.tensor(neutral) if vector is None else vector for vector in vectors)
    return torch.cat([v.expand(*stack, n) for v, n in zip(filled, widths, strict=True)], dim=-1)
