"""The expert product: sort (row, expert) pairs by expert, multiply, and add up in each row's order.

The products are those of `linear`, whose bits do not depend on how many rows chose an expert.
"""

from typing import NamedTuple

import torch
from numba.types import int32
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Ints, Rows, present, row
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.linear import Groups, multiply
from samewise.ops.cpu.matrix import Matrix
from samewise.ops.cpu.rowwise import RowItems, row_items, row_kernel, rows_of
from samewise.ops.cpu.vectors import LANES, bitcast, fma, load, splat, store


class _Sort(NamedTuple):
    rows: Ints
    chosen: Ints
    top_k: int
    experts: int
    block_rows: int
    groups: Groups
    places: Ints  # of each pair, once sorted


class _Sum(NamedTuple):
    items: RowItems
    results: Rows
    places: Ints
    weights: Rows
    residual: Rows
    out: Rows


def experts(
    launcher: Launcher,
    x: Tensor,
    up: Matrix,
    down: Matrix,
    chosen: Tensor,
    weights: Tensor,
    residual: Tensor | None,
) -> Tensor:
    pairs, top_k, count = chosen.numel(), chosen.shape[1], len(up.panels)
    block_rows = min(up.block_rows, down.block_rows)
    sizes = 1, 3 * (count + pairs // block_rows), pairs, pairs
    *tables, places = launcher.empty(sum(sizes), dtype=torch.int32).split(sizes)
    groups = Groups(*tables)
    launcher.launch(
        _sort, _Sort(launcher.live(x), chosen, top_k, count, block_rows, groups, places)
    )

    inner = multiply(launcher, x, up, launcher.empty(pairs, up.width), groups=groups)
    results = launcher.empty(pairs, down.width)
    multiply(launcher, inner, down, results, groups=groups._replace(sources=None))

    out = launcher.empty(len(x), down.width)
    items = row_items(launcher, x, top_k * down.width)
    launcher.launch(_sum, _Sum(items, results, places, weights, residual, out))
    return out


def _alone(a: _Sort, threads: int) -> int:
    return 1


def _counting_sort(a: _Sort, item: int, scratch: Bytes) -> None:
    pairs, cursors = a.rows[0] * a.top_k, bitcast(scratch, int32)
    for expert in range(a.experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[a.chosen[pair]] += 1

    first = blocks = 0
    for expert in range(a.experts):
        left, cursors[expert] = cursors[expert], first
        for remaining in range(-(-left // a.block_rows), 0, -1):  # blocks of even size
            entry, rows = a.groups.table + 3 * blocks, left // remaining
            entry[0], entry[1], entry[2] = expert, first, rows
            first, left, blocks = first + rows, left - rows, blocks + 1
    a.groups.count[0] = blocks

    for pair in range(pairs):
        place = cursors[a.chosen[pair]]
        a.places[pair], a.groups.sources[place] = place, pair // a.top_k
        cursors[a.chosen[pair]] = place + 1


_sort = Kernel(_alone, _counting_sort)


@row_kernel
def _sum(a: _Sum, item: int, scratch: Bytes) -> None:
    width, top_k = a.out.width, a.weights.width
    for index in rows_of(a.items, item):
        for at in range(0, width, LANES):
            total = splat(0)
            for place in range(top_k):
                result = load(row(a.results, a.places[index * top_k + place]) + at, width - at)
                total = fma(result, row(a.weights, index)[place], total)
            if present(a.residual):
                total += load(row(a.residual, index) + at, width - at)
            store(row(a.out, index) + at, total, width - at)
