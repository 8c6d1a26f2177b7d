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
from samewise.models.tensors import Tensors
from samewise.ops.base import Ops
from samewise.ops.weights import Weight

PIECE_ELEMENTS = 1 << 23  # bounds the memory that quantizing takes


class Reader(Protocol):
    def read(self, tensors: Tensors, module: Module, stored: Stored, index: Index) -> Weight: ...


class Product(Protocol):
    @property
    def parts(self) -> Sequence[Part]: ...

    def pack(self, fused: list[tuple[list[Part], Weight]]) -> None:
        """Take the parts' weights. Neighbours are joined as long as their format is the same."""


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

    def load(self, reader: Reader) -> None:
        hidden = True if self.ops.ranks.rank else None  # None: shown on a terminal only
        for product in tqdm(self.products, "Loading weights", disable=hidden, delay=2, leave=False):
            product.pack(self._fuse(product.parts, reader))
        self.tensors.finish()

    def _fuse(self, parts: Sequence[Part], reader: Reader) -> list[tuple[list[Part], Weight]]:
        def first_row(part: Part) -> Weight:
            stored, expert = next(_matrices(part))
            index = *expert, slice(0, 1), part.columns
            row = reader.read(self.tensors, part.module, stored, index)
            if row.scheme is None and not row.values.is_floating_point():
                raise ConfigError(
                    f"Tensor {stored.name} is {row.values.dtype}, but config.json has no "
                    "quantization_config that says how to read it."
                )
            return row

        samples = {part: first_row(part) for part in parts}
        runs = [list(run) for _, run in groupby(parts, lambda part: _format(samples[part]))]
        return [(run, self._assemble(run, samples[run[0]], reader)) for run in runs]

    def _assemble(self, parts: list[Part], sample: Weight, reader: Reader) -> Weight:
        *stack, _, _ = parts[0].module.shape
        shape = *stack, sum(len(part.rows) for part in parts)
        dtype = sample.values.dtype if sample.scheme else self.ops.settings.dtype
        values = sample.values.new_empty(*shape, sample.values.shape[1], dtype=dtype)
        scales = None
        if sample.scales is not None:
            scales = sample.scales.new_empty(*shape, sample.scales.shape[1])
        first = 0
        for part in parts:
            for number, (stored, expert) in enumerate(_matrices(part)):
                for start, covered, chosen in _pieces(part):
                    index = *expert, covered, part.columns
                    piece = reader.read(self.tensors, part.module, stored, index)
                    for whole, source in ((values, piece.values), (scales, piece.scales)):
                        if whole is not None and source is not None:
                            taken = source[chosen]
                            matrix = whole[number] if stack else whole
                            matrix[first + start : first + start + len(taken)] = taken
            first += len(part.rows)
        return Weight(values, scales, sample.scheme)


def _format(weight: Weight) -> object:
    return weight.scheme, None if weight.scales is None else weight.scales.dtype


def _matrices(part: Part) -> Iterator[tuple[Stored, Index]]:
    """Where each of a part's matrices lies: in a tensor of its own, or in a stack."""
    for stored in part.stored:
        if len(stored.shape) == 2:
            yield stored, ()
        else:
            yield from ((stored, (expert,)) for expert in range(stored.shape[0]))


def _pieces(part: Part) -> Iterator[tuple[int, slice, slice | Tensor]]:
    """For each piece: its first output row, the stored rows that cover it, and those it takes."""
    step = max(1, PIECE_ELEMENTS // part.module.shape[-1])
    for start in range(0, len(part.rows), step):
        rows = part.rows[start : start + step]
        low, high = int(rows.min()), int(rows.max()) + 1
        whole = torch.equal(rows, torch.arange(low, high))
        yield start, slice(low, high), slice(None) if whole else rows - low
