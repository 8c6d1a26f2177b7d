"""The driver of every matrix product, whatever the weights' format, and the embedding lookup.

A work item is a block of rows times one panel. A thread prepares the block (rounds or quantizes
it) in its own scratch, and keeps it there for as long as its items share it.
"""

from functools import cache
from typing import NamedTuple

from numba.types import float32
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Rows, present, row
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import FUNCTIONS, SWIGLU_OAI, activate
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.matrix import MAX_BLOCK_ROWS, Format, Matrix
from samewise.ops.cpu.staging import Staged
from samewise.ops.cpu.threads import memo
from samewise.ops.cpu.tile import PANEL, VECTORS
from samewise.ops.cpu.vectors import (
    LANES,
    SUM_VECTORS,
    bitcast,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
)

# A block's tiles take turns on a slice of the panel, and fetch the next slice between them. With
# few rows memory must never rest, which it manages only with slices that fit the first-level cache.
# With many, slices that fit the second level save storing and reloading the sums.
_SLICE_BYTES = 7 << 10
_SLICE_SIZES = 1, 2, 2, 2, 2, 2, 18  # in `_SLICE_BYTES`, by the number of tiles
_MIN_BLOCK_ROWS = 48
_SUMS_BYTES = 4 * PANEL * MAX_BLOCK_ROWS  # at the start of scratch
_SPARE_BYTES = 8 * _SLICE_BYTES * max(_SLICE_SIZES)  # then a decoded slice, and the prepared rows


class Groups(NamedTuple):
    """Runs of result rows that each go through one matrix of a stack."""

    count: Ints  # [1]
    table: Ints  # [count, 3]: matrix, first row, and 1 to `Matrix.block_rows` rows
    sources: Ints  # the row of x for each result row; None if it is the same row


class _Product(NamedTuple):
    rows: Ints
    groups: Groups
    x: Rows
    residual: Rows
    out: Rows
    weights: Bytes
    stack: int
    panels: int
    panel_bytes: int
    width: int
    depth: int
    operand_bytes: int
    block_rows: int
    slice_depth: int
    bias: Floats
    scale: Floats
    function: int
    gated: bool
    limit: float
    threads: int


def multiply(
    launcher: Launcher,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """Fill `out`. Without `groups`, a stack's matrices take consecutive channels of x and out."""
    stack, panels, panel_bytes = matrix.panels.shape
    if x.shape[1] != matrix.depth * (1 if groups else stack):
        raise ValueError(f"{x.shape[1]} channels do not fit a matrix of depth {matrix.depth}")
    activation = matrix.activation
    arguments = _Product(
        launcher.live(x), groups or Groups(None, None, None), x, residual, out,
        matrix.panels, stack, panels, panel_bytes, matrix.width, matrix.depth,
        matrix.operand_bytes, matrix.block_rows, _slice_depth(matrix), matrix.bias, matrix.scale,
        FUNCTIONS.index(activation.function), activation.gated, activation.limit, launcher.threads,
    )  # fmt: skip
    launcher.launch(_product_kernel(matrix.format), arguments, None if groups else matrix.panels)
    return out


def _slice_depth(matrix: Matrix) -> int:
    unit = matrix.format.unit or matrix.depth
    return max(round(_SLICE_BYTES * matrix.depth / matrix.panels.shape[2] / unit), 1) * unit


@helper
def _count_blocks(a: _Product) -> int:
    """Where there are rows enough, each thread gets blocks that no other has to prepare."""
    blocks = -(-a.rows[0] // a.block_rows)
    even = -(-blocks // a.threads) * a.threads
    return even if a.rows[0] >= even * _MIN_BLOCK_ROWS else blocks


def _plan_product(a: _Product, threads: int) -> int:
    if present(a.groups.count):
        return a.groups.count[0] * a.panels
    return a.stack * _count_blocks(a) * a.panels


@helper
def _locate(a: _Product, block: int, height: int) -> tuple[int, int, int, int]:
    """A block's matrix, the head whose channels it uses, its first row and its number of rows."""
    if present(a.groups.count):
        entry = a.groups.table + 3 * block
        return entry[0], 0, entry[1], entry[2]
    rows = a.rows[0]
    blocks, tiles = _count_blocks(a), -(-rows // height)
    head, index = divmod(block, blocks)
    first = tiles * index // blocks * height
    return head, head, first, min(tiles * (index + 1) // blocks * height, rows) - first


@helper
def _affine(a: _Product, sums: Floats, panel: int, at: int) -> Staged:
    y = load(sums + at)
    if present(a.bias):
        y += load(a.bias + (panel * PANEL + at))
    if present(a.scale):
        y *= load(a.scale + (panel * PANEL + at))
    return y


@helper
def _fetch_row(a: _Product, index: int, first: int, count: int) -> None:
    """What `_finish_row` touches is often in another core's cache."""
    for at in range(first, first + count, LANES):
        prefetch(row(a.out, index) + at)
        if present(a.residual):
            prefetch(row(a.residual, index) + at)


@helper
def _finish_row(a: _Product, sums: Floats, panel: int, index: int, first: int, count: int) -> None:
    for at in range(0, count, LANES):
        y = activate(a.function, _affine(a, sums, panel, at), a.limit)
        if a.gated:
            up = _affine(a, sums, panel, at + PANEL // 2)
            if a.function == SWIGLU_OAI:
                up = minimum(maximum(up, -a.limit), a.limit) + 1.0
            y *= up
        if present(a.residual):
            y += load(row(a.residual, index) + (first + at), count - at)
        store(row(a.out, index) + (first + at), y, count - at)


@cache
def _product_kernel(format: Format) -> Kernel:
    prepare, multiply_tile, height = format.prepare, format.multiply, format.height

    @helper
    def prepare_block(a: _Product, head: int, first: int, rows: int, operands: Bytes) -> None:
        for at in range(rows):
            source = a.groups.sources[first + at] if present(a.groups.sources) else first + at
            prepare(row(a.x, source) + head * a.depth, a.depth, operands + at * a.operand_bytes)

    def product(a: _Product, item: int, scratch: Bytes) -> None:
        block, panel = divmod(item, a.panels)
        matrix, head, first, rows = _locate(a, block, height)
        sums, spare = bitcast(scratch, float32), scratch + _SUMS_BYTES
        operands = spare + _SPARE_BYTES
        if memo(scratch)[0] != block:
            memo(scratch)[0] = block
            prepare_block(a, head, first, rows, operands)

        run = PANEL // 2 if a.gated else PANEL
        column, columns = head * a.width + panel * run, min(run, a.width - panel * run)
        panel += matrix * a.panels
        weights, channel_bytes = a.weights + panel * a.panel_bytes, a.panel_bytes / a.depth
        tiles = -(-rows // height)
        low, taller = divmod(rows, tiles)  # even heights, since a low tile is slow
        # The channels in a slice, and how many bytes ahead to fetch. They stay inline: in a
        # helper, LLVM spills AVX2's sums.
        cut = a.slice_depth * _SLICE_SIZES[min(tiles, len(_SLICE_SIZES)) - 1]
        rereads = tiles > 1 or rows * VECTORS > SUM_VECTORS
        cut = min(cut, a.depth) if rereads else a.depth
        lead = int(cut * channel_bytes) if rereads else _SLICE_BYTES * (1 + rows // 4)

        for start in range(0, a.depth, cut):
            end, done = min(start + cut, a.depth), 0
            ahead = weights + (int(start * channel_bytes) + lead)
            fetched = int((end - start) * channel_bytes / tiles)  # by each tile
            for tile in range(tiles):
                count, out = low + (tile < taller), sums + (done * PANEL if cut < a.depth else 0)
                finished = count if end == a.depth else 0
                for at in range(finished):
                    _fetch_row(a, first + done + at, column, columns)
                multiply_tile(
                    count, operands + done * a.operand_bytes, a.operand_bytes, weights, a.depth,
                    (start, end), out, (ahead + tile * fetched, fetched), (tile, tiles, spare),
                )  # fmt: skip
                for at in range(finished):
                    _finish_row(a, out + at * PANEL, panel, first + done + at, column, columns)
                done += count

    return Kernel(_plan_product, product)


class _Lookup(NamedTuple):
    rows: Ints
    tokens: Ints
    out: Rows
    weights: Bytes
    panel_bytes: int
    first: int
    held: int
    scale: float


def embed(launcher: Launcher, tokens: Tensor, table: Matrix, scale: float, first: int) -> Tensor:
    out = launcher.empty(len(tokens), table.depth)
    weights = table.panels, table.panels.shape[2]
    arguments = _Lookup(launcher.live(tokens), tokens, out, *weights, first, table.width, scale)
    launcher.launch(_lookup_kernel(table.format), arguments)
    return out


def _plan_lookup(a: _Lookup, threads: int) -> int:
    return a.rows[0]


@cache
def _lookup_kernel(format: Format) -> Kernel:
    unpack = format.unpack

    def lookup(a: _Lookup, item: int, scratch: Bytes) -> None:
        index, out, depth = a.tokens[item] - a.first, row(a.out, item), a.out.width
        held = 0 <= index < a.held
        if held:
            unpack(a.weights + index // PANEL * a.panel_bytes, index % PANEL, depth, out)
        for at in range(0, depth, LANES):
            store(out + at, load(out + at, depth - at) * a.scale if held else splat(0), depth - at)

    return Kernel(_plan_lookup, lookup)
