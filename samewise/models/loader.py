"""Collects a model's declarations, then reads its matrices one piece at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from samewise.contracts.cache import CacheDeclaration
from samewise.contracts.errors import ConfigError
from samewise.models.modules import Index, Module, Part, Stored
from samewise.models.precision import Precision
from samewise.models.tensors import Tensors
from samewise.ops.base import Ops
from samewise.ops.weights import Weight

PIECE_ELEMENTS = 1 << 23  # bounds the memory that quantizing takes

Fused = tuple[list[Part], Weight]  # neighbouring parts of one format, and all their rows


class Product(Protocol):
    @property
    def parts(self) -> Sequence[Part]: ...

    def pack(self, fused: list[Fused]) -> None:
        """Take the parts' weights."""


class Loader:
    def __init__(self, tensors: Tensors, ops: Ops) -> None:
        self.tensors = tensors
        self.ops = ops
        self.products: list[Product] = []
        self.caches: list[CacheDeclaration] = []

    @property
    def modules(self) -> list[Module]:
        parts = (part for product in self.products for part in product.parts)
        return list(dict.fromkeys(part.module for part in parts))

    def load(self, precision: Precision | None = None) -> None:
        """Read and pack every product. Without a `precision`, nothing is quantized."""
        hidden = True if self.ops.ranks.rank else None  # None: shown on a terminal only
        for product in tqdm(self.products, "Loading weights", disable=hidden, delay=2, leave=False):
            product.pack(self._fuse(product.parts, precision))
        self.tensors.finish()

    def _fuse(self, parts: Sequence[Part], precision: Precision | None) -> list[Fused]:
        # Only the files can tell a part's format, so one row of each is read first.
        samples = {}
        for part in parts:
            stored, expert = next(_matrices(part))
            samples[part] = self._read(part, stored, (*expert, slice(0, 1)), precision)
        runs = [list(run) for _, run in groupby(parts, lambda part: _format(samples[part]))]
        return [(run, self._assemble(run, samples[run[0]], precision)) for run in runs]

    def _assemble(self, parts: list[Part], sample: Weight, precision: Precision | None) -> Weight:
        """The parts' rows, one part after another, in the format of `sample`."""
        *stack, _, _ = parts[0].module.shape
        shape = *stack, sum(len(part.rows) for part in parts)
        dtype = sample.values.dtype if sample.scheme else self.ops.settings.dtype
        values = sample.values.new_empty(*shape, sample.values.shape[1], dtype=dtype)
        scales = None
        if sample.scales is not None:
            scales = sample.scales.new_empty(*shape, sample.scales.shape[1])
        first = 0
        for part in parts:
            pieces = list(_pieces(part, first))
            for number, (stored, expert) in enumerate(_matrices(part)):
                for filled, covered, chosen in pieces:
                    piece = self._read(part, stored, (*expert, covered), precision)
                    if _format(piece) != _format(sample):
                        raise ConfigError(
                            f"{stored.name} is not in the format of its layer's first expert. "
                            f"Give them one with --quantization-rules '{part.module.name}=int8'."
                        )
                    target = (number, filled) if stack else filled
                    values[target] = piece.values[chosen]
                    if scales is not None and piece.scales is not None:
                        scales[target] = piece.scales[chosen]
            first += len(part.rows)
        return Weight(values, scales, sample.scheme)

    def _read(self, part: Part, stored: Stored, rows: Index, precision: Precision | None) -> Weight:
        index = *rows, part.columns
        if precision is None:
            return Weight(self.tensors.read_plain(stored, index))
        return precision.read(self.tensors, part.module, stored, index)


def _format(weight: Weight) -> object:
    return weight.scheme, None if weight.scales is None else weight.scales.dtype


def _matrices(part: Part) -> Iterator[tuple[Stored, Index]]:
    """Where each of a part's matrices lies: in a tensor of its own, or in a stack."""
    for stored in part.stored:
        if len(stored.shape) == 2:
            yield stored, ()
        else:
            yield from ((stored, (expert,)) for expert in range(stored.shape[0]))


def _pieces(part: Part, first: int) -> Iterator[tuple[slice, slice, slice | Tensor]]:
    """For each piece: the rows it fills, the stored rows that cover it, and those it takes."""
    for rows in part.rows.split(max(1, PIECE_ELEMENTS // part.module.shape[-1])):
        low, high = int(rows.min()), int(rows.max()) + 1
        chosen = slice(None) if torch.equal(rows, torch.arange(low, high)) else rows - low
        yield slice(first, first + len(rows)), slice(low, high), chosen
        first += len(rows)
