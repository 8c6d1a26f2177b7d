"""Choosing experts."""

import math
from typing import NamedTuple

import torch
from numba.types import float32
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Rows, present, row
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.functions import exp, sigmoid
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.rowwise import RowItems, row_items, row_kernel, rows_of
from samewise.ops.cpu.vectors import (
    LANES,
    bitcast,
    lane_bits,
    load,
    lowest_bit,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
)
from samewise.ops.specs import Routing


class _Route(NamedTuple):
    items: RowItems
    logits: Rows
    softmax: bool
    normalize: bool
    scale: float
    bias: Floats
    groups: int
    top_groups: int
    group_top: int
    chosen: Ints
    weights: Rows


def route(launcher: Launcher, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    chosen = launcher.empty(len(logits), routing.top_k, dtype=torch.int32)
    weights = launcher.empty(len(logits), routing.top_k)
    arguments = _Route(
        row_items(launcher, logits, logits.shape[1] * routing.top_k), logits,
        routing.score == "softmax", routing.normalize, routing.scale, routing.bias,
        routing.groups, routing.top_groups, routing.group_top, chosen, weights,
    )  # fmt: skip
    launcher.launch(_route, arguments)
    return chosen, weights


@helper
def _largest(x: Floats, count: int) -> float:
    """Passing over NaN."""
    largest = splat(-math.inf)
    for at in range(0, count, LANES):
        largest = maximum(largest, load(x + at, count - at, math.nan))
    return max_lanes(largest)


@helper
def _take_best(x: Floats, count: int) -> tuple[int, float]:
    """The first largest element and its value. It is then NaN, so that it is not taken again."""
    largest, best = _largest(x, count), 0
    for at in range(0, count, LANES):
        found = lane_bits(load(x + at, count - at, math.nan) == largest)
        if found:
            best = at + lowest_bit(found)
            break
    x[best] = math.nan
    return best, largest


@helper
def _score(a: _Route, logits: Floats, scores: Floats, ranking: Floats) -> None:
    """Fill whole vectors of `scores` and `ranking`."""
    count = a.logits.width
    largest, total = _largest(logits, count), splat(0)
    for at in range(0, count, LANES):
        x = load(logits + at, count - at, -math.inf)
        x = exp(x - largest) if a.softmax else sigmoid(x)
        total += x
        store(scores + at, x)
    divisor = sum_lanes(total) if a.softmax else float32(1)
    for at in range(0, count, LANES):
        x = load(scores + at) / divisor
        store(scores + at, x)
        if present(a.bias):
            x += load(a.bias + at, count - at)
        # A row of NaN still chooses real experts, since their ids become addresses.
        store(ranking + at, maximum(splat(-math.inf), x))


@helper
def _close_groups(a: _Route, ranking: Floats, merits: Floats, members: Floats) -> None:
    size = a.logits.width // a.groups
    for group in range(a.groups):
        for at in range(0, size, LANES):
            store(members + at, load(ranking + (group * size + at)))
        merit = float32(0)
        for _ in range(a.group_top):
            merit += _take_best(members, size)[1]
        merits[group] = merit
    for _ in range(a.top_groups):
        _take_best(merits, a.groups)
    for group in range(a.groups):
        if not math.isnan(merits[group]):
            for at in range(0, size, LANES):
                store(ranking + (group * size + at), splat(-math.inf), size - at)


@row_kernel
def _route(a: _Route, item: int, scratch: Bytes) -> None:
    count, top_k = a.logits.width, a.weights.width
    scores, spacing = bitcast(scratch, float32), count + LANES
    ranking = scores + spacing
    for index in rows_of(a.items, item):
        _score(a, row(a.logits, index), scores, ranking)
        if a.groups > 1:
            _close_groups(a, ranking, scores + 2 * spacing, scores + 3 * spacing)
        chosen, total = a.chosen + index * top_k, float32(0)
        for place in range(top_k):
            chosen[place] = _take_best(ranking, count)[0]
            total += scores[chosen[place]]
        divisor = total + float32(1e-20) if a.normalize else float32(1)
        for place in range(top_k):
            row(a.weights, index)[place] = scores[chosen[place]] / divisor * a.scale
