"""Kernels that map each row to a row: norms, gates, sums, joins and rotation angles."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numba.types import float32
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Rows, present, row
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import FUNCTIONS, activate
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.vectors import LANES, fma, load, splat, sqrt, store, sum_lanes
from samewise.ops.specs import Function, Norm

_ITEM_ELEMENTS = 8192  # less work than this is not worth handing to another thread


class RowItems(NamedTuple):
    """The first field of a row kernel's arguments."""

    live: Ints
    per_item: int


def row_items(launcher: Launcher, x: Tensor, cost: int) -> RowItems:
    """`cost` is the work of one row, in elements."""
    return RowItems(launcher.live(x), -(-_ITEM_ELEMENTS // cost))


@helper
def rows_of(items: RowItems, item: int) -> range:
    return range(item * items.per_item, min((item + 1) * items.per_item, items.live[0]))


def _plan_rows(items: RowItems, threads: int) -> int:
    return -(-items.live[0] // items.per_item)


def row_kernel(run: Callable[..., None]) -> Kernel:
    return Kernel(_plan_rows, run)


class Scaling(NamedTuple):
    """A `Norm`, for a kernel."""

    weight: Floats
    weights: int
    group: int
    eps: float


def scaling(norm: Norm | None) -> Scaling:
    if norm is None:
        return Scaling(None, 0, 0, 0.0)
    return Scaling(norm.weight, norm.weight.numel(), norm.group, norm.eps)


@helper
def normalize(norm: Scaling, x: Floats, width: int, out: Floats) -> None:
    group = norm.group
    for index in range(width // group):
        first = index * group
        weight = norm.weight + (first if norm.weights > group else 0)
        squares = splat(0)
        for at in range(0, group, LANES):
            part = load(x + (first + at), group - at)
            squares = fma(part, part, squares)
        factor = float32(1) / sqrt(sum_lanes(squares) / float32(group) + norm.eps)
        for at in range(0, group, LANES):
            scaled = load(x + (first + at), group - at) * factor * load(weight + at, group - at)
            store(out + (first + at), scaled, group - at)


class _Norm(NamedTuple):
    items: RowItems
    x: Rows
    norm: Scaling
    residual: Rows
    out: Rows


@row_kernel
def _norm(a: _Norm, item: int, scratch: Bytes) -> None:
    width = a.x.width
    for index in rows_of(a.items, item):
        out = row(a.out, index)
        normalize(a.norm, row(a.x, index), width, out)
        if present(a.residual):
            for at in range(0, width, LANES):
                total = load(out + at, width - at) + load(row(a.residual, index) + at, width - at)
                store(out + at, total, width - at)


def norm(launcher: Launcher, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    out = launcher.empty(*x.shape)
    items = row_items(launcher, x, x.shape[1])
    launcher.launch(_norm, _Norm(items, x, scaling(norm), residual, out))
    return out


class _Combine(NamedTuple):
    items: RowItems
    x: Rows
    addend: Rows
    gate: Rows
    function: int
    scale: float
    out: Rows


@row_kernel
def _combine(a: _Combine, item: int, scratch: Bytes) -> None:
    width = a.x.width
    for index in rows_of(a.items, item):
        for at in range(0, width, LANES):
            y = load(row(a.x, index) + at, width - at)
            if present(a.addend):
                y += load(row(a.addend, index) + at, width - at)
            if present(a.gate):
                gates = row(a.gate, index)
                gate = splat(gates[0]) if a.gate.width == 1 else load(gates + at, width - at)
                y *= activate(a.function, gate, float32(0))
            store(row(a.out, index) + at, y * a.scale, width - at)


def combine(
    launcher: Launcher,
    x: Tensor,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    function: Function = "identity",
    scale: float = 1.0,
) -> Tensor:
    """(x + addend) * function(gate) * scale."""
    out = launcher.empty(*x.shape)
    items = row_items(launcher, x, x.shape[1])
    arguments = _Combine(items, x, addend, gate, FUNCTIONS.index(function), scale, out)
    launcher.launch(_combine, arguments)
    return out


class _Place(NamedTuple):
    items: RowItems
    x: Rows
    heads: int
    offset: int  # within each head of `out`
    out: Rows


@row_kernel
def _place(a: _Place, item: int, scratch: Bytes) -> None:
    size, joined = a.x.width // a.heads, a.out.width // a.heads
    for index in rows_of(a.items, item):
        for head in range(a.heads):
            x, out = row(a.x, index) + head * size, row(a.out, index) + (head * joined + a.offset)
            for at in range(0, size, LANES):
                store(out + at, load(x + at, size - at), size - at)


def concat(launcher: Launcher, parts: Sequence[Tensor], heads: int) -> Tensor:
    out = launcher.empty(len(parts[0]), sum(part.shape[1] for part in parts))
    offset = 0
    for part in parts:
        items = row_items(launcher, part, part.shape[1])
        launcher.launch(_place, _Place(items, part, heads, offset, out))
        offset += part.shape[1] // heads
    return out


class _Angles(NamedTuple):
    items: RowItems
    positions: Ints
    frequencies: Floats
    scale: float
    out: Rows


@row_kernel
def _angles(a: _Angles, item: int, scratch: Bytes) -> None:
    count = a.out.width // 2
    for index in rows_of(a.items, item):
        out = row(a.out, index)
        for at in range(count):
            turn = float32(a.positions[index]) * a.frequencies[at]
            out[at], out[count + at] = math.cos(turn) * a.scale, math.sin(turn) * a.scale


def angles(launcher: Launcher, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    out = launcher.empty(len(positions), 2 * len(frequencies))
    items = row_items(launcher, positions, 32 * out.shape[1])
    launcher.launch(_angles, _Angles(items, positions, frequencies, scale, out))
    return out
