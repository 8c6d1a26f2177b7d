"""How a matrix is named: to a low-precision plan, in the files, and by the layer that uses it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# A "gate" has few rows and steers the rest: a router, or a recurrence's decay.
# A "latent" is the up-projection of latent attention, which runs transposed.
Role = Literal["linear", "expert", "embedding", "head", "gate", "latent"]
Index = tuple[int | slice, ...]
TEXT_PREFIXES = "model.language_model.", "language_model.model."  # "model." in a multimodal file


class Module(NamedTuple):
    """A whole matrix `[N, K]`, or a layer's experts `[E, N, K]` whatever their layout on disk."""

    name: str
    shape: tuple[int, ...]
    role: Role = "linear"


class Stored(NamedTuple):
    """A tensor in the files. If `transposed`, they swap the last two dimensions of `shape`."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Part:
    """What one rank takes of a module, giving (x W' + bias) * scale."""

    module: Module
    stored: list[Stored]  # one tensor, or one for each expert
    rows: Tensor  # in the order of the outputs
    columns: slice
    bias: Tensor | None = None
    scale: Tensor | None = None

    def scaled(self, after: float | Tensor = 1.0, before: float = 1.0) -> "Part":
        """Fold in a multiplier of the outputs, and one of the input."""
        scale = torch.ones(len(self.rows)) * after * before
        if bool((scale == 1).all()) and before == 1:
            return self
        return replace(self, scale=scale, bias=None if self.bias is None else self.bias / before)
