"""Matrices packed in panels of `PANEL` columns, and the formats of plain weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from numba.types import uint32
from torch import Tensor
from torch.nn import functional

from samewise.ops.cpu.arguments import Bytes, Floats
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.memory import Arena, round_up
from samewise.ops.cpu.staging import Staged, loop, primitive
from samewise.ops.cpu.threads import SCRATCH_BYTES
from samewise.ops.cpu.tile import (
    ELEMENTS,
    HEIGHT,
    PANEL,
    VECTORS,
    Element,
    Lookahead,
    Sums,
    emit_tile,
    multiply_step,
    round_operand,
)
from samewise.ops.cpu.vectors import LANES, bitcast, load, store
from samewise.ops.specs import Activation
from samewise.ops.weights import Weight

MAX_BLOCK_ROWS = 132


class Format(NamedTuple):
    """What the product's driver needs of a weight format. Pointers to packed data are bytes."""

    # (x, depth, operand): one row of floats, as `multiply` wants it. It may write past the row.
    prepare: Callable[..., None]
    # (rows, operands, operand bytes, panel, depth, (first, end), out, (ahead, bytes), turn):
    # channels `first` to `end` of a tile of rows times a panel, into `out[rows, PANEL]`, which has
    # the sums of the channels before. It fetches the bytes at `ahead` meanwhile. `turn` is (tile,
    # tiles, spare): the first of the tiles on these channels may leave the others data in `spare`.
    multiply: Callable[..., None]
    # (panel, column, depth, out): one column's weights as floats
    unpack: Callable[..., None]
    unit: int  # `first` is a multiple of this; 0 if the depth cannot be cut
    height: int = HEIGHT  # the most rows that `multiply` takes


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    panels: Tensor  # uint8 [stack, panels, bytes]
    width: int  # of the result
    depth: int
    operand_bytes: int  # of one prepared row
    bias: Tensor | None  # [stack, panels, PANEL]
    scale: Tensor | None
    activation: Activation

    @property
    def block_rows(self) -> int:
        """The most rows that a thread prepares at once."""
        rows = min(SCRATCH_BYTES // 2 // self.operand_bytes, MAX_BLOCK_ROWS)
        return rows - rows % self.format.height


def by_panel(x: Tensor, gated: bool) -> Tensor:
    """`[..., N, X]` as `[stack, panels, PANEL, X]`, padded with zeros.

    A gated matrix's panel has half a panel of gates and then the columns that they gate.
    """
    halves = 2 if gated else 1
    run = PANEL // halves
    x = x.reshape(-1, halves, x.shape[-2] // halves, x.shape[-1])
    if missing := -x.shape[2] % run:
        x = functional.pad(x, (0, 0, 0, missing))
    return x.unflatten(2, (-1, run)).transpose(1, 2).flatten(2, 3)


def by_column(x: Tensor | None, gated: bool) -> Tensor | None:
    return None if x is None else by_panel(x.float()[..., None], gated)[..., 0].contiguous()


def pack_plain(
    weight: Weight, gated: bool, dtype: torch.dtype, arena: Arena
) -> tuple[Format, Tensor, int]:
    """The format, panels of `[words of depth, PANEL]`, and the bytes of a prepared row."""
    element = ELEMENTS[dtype, dtype]
    depth = round_up(weight.channels, element.pair)
    stack = weight.values.reshape(-1, *weight.values.shape[-2:])
    count = -(-stack.shape[1] // PANEL)
    panels = arena.take(len(stack) * count * PANEL * depth * dtype.itemsize)
    panels = panels.view(len(stack), count, -1)
    for source, target in zip(stack, panels, strict=True):
        if source.shape[1] != depth:
            source = functional.pad(source, (0, 1))
        words = by_panel(source.to(dtype).contiguous().view(torch.int32), gated)[0]
        target.view(torch.int32).view(count, -1, PANEL).copy_(words.transpose(1, 2))
    return plain_format(element), panels, round_up(depth, LANES) * element.operand.bitwidth // 8


@cache
def plain_format(element: Element) -> Format:
    rounded, operand_type, pair = round_operand(element), element.operand, element.pair

    @helper
    def prepare(x: Floats, depth: int, operand: Bytes) -> None:
        for at in range(0, depth, LANES):
            store(bitcast(operand, operand_type) + at, rounded(load(x + at, depth - at)))

    @primitive
    def multiply(rows, operands, stride, panel, depth, channels, out, ahead, turn):  # type: ignore[no-untyped-def]
        first, end = ((channel + (pair - 1)) // pair for channel in channels)

        def accumulate(sums: Sums, vectors: range) -> None:
            starts = [operands + row * stride for row in range(len(sums))]
            share = ahead[1] // VECTORS
            its_bytes = ahead[0] + share * vectors.start, share * len(vectors)
            lookahead = Lookahead(its_bytes, end - first, len(vectors))
            for step in loop(first, end):
                columns = [panel + (step * PANEL + vector * LANES) * 4 for vector in vectors]
                multiply_step(element, sums, starts, step, columns)
                lookahead.tick()

        emit_tile(rows, out, PANEL, accumulate, resume=first > 0)

    @primitive
    def unpack(panel: Staged, column: Staged, depth: Staged, out: Staged) -> None:
        for half in range(pair):
            for at in loop(half, depth, pair):
                out[at] = element.widen(bitcast(panel, uint32)[at // pair * PANEL + column], half)

    return Format(prepare, multiply, unpack, pair)
