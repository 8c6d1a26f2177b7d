"""Paged attention.

A query's result is the merge, in order, of a partial softmax for each span of keys. A work item
is a block of queries and one KV head. When a sequence has too few queries to occupy the threads,
each span is an item instead, and a second kernel does the same merges afterwards.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from numba.types import float32, int64, uint8
from torch import Tensor

from samewise.ops.batch import Batch
from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Longs, Rows, present, row
from samewise.ops.cpu.cache import Store, page_map, store_of
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import LOG2_E, exp2, tanh
from samewise.ops.cpu.keyspans import GROUPS, SPAN, find_span, span_products, span_repairer
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.memory import round_up
from samewise.ops.cpu.staging import primitive
from samewise.ops.cpu.tile import HEIGHT, PANEL, VECTORS, Element, round_operand
from samewise.ops.cpu.vectors import (
    LANES,
    bitcast,
    fma,
    lane_numbers,
    load,
    max_lanes,
    maximum,
    minimum,
    select,
    splat,
    store,
    sum_lanes,
)
from samewise.ops.specs import Attention, PagedCache

_BLOCK_QUERIES = 96
_SPLIT_FLOATS = 4 << 20  # room for the spans' results; sequences beyond it are not split
_UNLIMITED = 1 << 40

# A partial softmax is a run of floats: the largest score (in powers of two), the sum of the
# weights relative to it, and from `_VALUES` on the weighted sum of the values.
_PEAK, _TOTAL, _VALUES = 0, 1, LANES


class _Attend(NamedTuple):
    sequences: Ints
    row_starts: Ints
    lengths: Ints
    page_starts: Ints
    pages: Ints
    q: Rows
    cache: Store
    sharing: int  # query heads for each KV head
    block: int  # rows of q in a work item
    behind: int  # how far a query sees
    beyond: int
    scale: float
    soft_cap: float
    sinks: Floats
    partial_size: int
    first_items: Longs  # [S + 1]
    first_partials: Longs  # [S] where a split sequence's results go in `partials`, or -1
    partials: Floats
    out: Rows


def attention(
    launcher: Launcher,
    element: Element,
    q: Tensor,
    cache: PagedCache,
    batch: Batch,
    spec: Attention,
) -> Tensor:
    declared = cache.declared
    sharing, reach = spec.heads // declared.heads, (spec.window or _UNLIMITED) - 1
    plan = launcher.empty(2, len(batch.row_starts), dtype=torch.int64)
    out = launcher.empty(len(q), spec.heads * declared.value_size)
    arguments = _Attend(
        *(batch.sequences, batch.row_starts, batch.lengths, batch.page_starts),
        *(page_map(cache, batch).pages, q, store_of(cache, element)),
        *(sharing, max(_BLOCK_QUERIES // sharing, 1), reach, 0 if spec.causal else reach),
        *(spec.scale, spec.soft_cap or 0.0, spec.sinks),
        _VALUES + round_up(declared.value_size, PANEL),
        *(plan[0], plan[1], launcher.empty(_SPLIT_FLOATS), out),
    )
    launcher.launch(_attend_kernel(element, declared.value_in_key), arguments)
    launcher.launch(_MERGE, arguments)
    return out


@helper
def _rows(a: _Attend, sequence: int) -> int:
    return a.row_starts[sequence + 1] - a.row_starts[sequence]


@helper
def _visible(a: _Attend, sequence: int, first_row: int, end_row: int) -> tuple[int, int]:
    """The range of positions that some of a sequence's new rows see."""
    start = a.lengths[sequence] - _rows(a, sequence)
    return max(start + first_row - a.behind, 0), min(
        start + end_row + a.beyond, a.lengths[sequence]
    )


@helper
def _span_count(a: _Attend, sequence: int) -> int:
    first, end = _visible(a, sequence, 0, _rows(a, sequence))
    return (end - 1) // SPAN - first // SPAN + 1


def _plan_attention(a: _Attend, threads: int) -> int:
    items = used = 0
    for sequence in range(a.sequences[0]):
        rows, spans = _rows(a, sequence), _span_count(a, sequence)
        needed = a.cache.heads * spans * rows * a.sharing * a.partial_size
        split = threads > 1 and 0 < rows <= a.block and spans > 1 and used + needed <= _SPLIT_FLOATS
        a.first_items[sequence], a.first_partials[sequence] = items, used if split else -1
        items += a.cache.heads * (spans if split else -(-rows // a.block))
        used += needed if split else 0
    a.first_items[a.sequences[0]] = items
    return items


@helper
def _sequence_of(a: _Attend, item: int) -> int:
    low, high = 0, a.sequences[0]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a.first_items[middle] <= item else (low, middle)
    return low


@helper
def _clear(a: _Attend, partial: Floats) -> None:
    for at in range(0, a.partial_size, LANES):
        store(partial + at, splat(0))
    partial[_PEAK] = -math.inf


@helper
def _merge(a: _Attend, into: Floats, new: Floats) -> None:
    if new[_TOTAL] == 0:  # the query sees nothing of this span
        return
    peak = maximum(into[_PEAK], new[_PEAK])
    factors = exp2(select(lane_numbers() == 0, into[_PEAK], new[_PEAK]) - peak)
    into[_PEAK], into[_TOTAL] = peak, fma(new[_TOTAL], factors[1], into[_TOTAL] * factors[0])
    for at in range(_VALUES, _VALUES + a.cache.value_size, LANES):
        store(into + at, fma(load(new + at), factors[1], load(into + at) * factors[0]))


@helper
def _finish(a: _Attend, partial: Floats, index: int, head: int) -> None:
    total, size = partial[_TOTAL], a.cache.value_size
    if present(a.sinks):
        total += exp2(minimum(a.sinks[head] * float32(LOG2_E) - partial[_PEAK], 127.0))
    out, factor = row(a.out, index) + head * size, float32(1) / total
    for at in range(0, size, LANES):
        store(out + at, load(partial + (_VALUES + at)) * factor, size - at)


@cache
def _attend_kernel(element: Element, value_in_key: bool) -> Kernel:
    operand, rounded = element.operand, round_operand(element)
    degree = 6 if element.pair == 1 else 3  # of exp2: bfloat16 rounds the weights more than this
    repair = span_repairer(element, value_in_key)
    times_keys, times_values = span_products(element)
    weight_of = primitive(lambda x: exp2(x, degree))

    @helper
    def weigh(a, scores, shares, groups, first, end, partial):  # type: ignore[no-untyped-def]
        """One query's softmax over the columns `first` to `end`, with zeros around them."""
        start, stop = groups[0] * LANES, groups[1] * LANES
        factor = a.scale * float32(LOG2_E)
        if a.soft_cap:
            factor = a.soft_cap * float32(LOG2_E)
            for at in range(start, stop, LANES):
                store(scores + at, tanh(load(scores + at) * (a.scale / a.soft_cap)))
        for at in range(start, first, LANES):
            store(scores + at, select(lane_numbers() < first - at, -math.inf, load(scores + at)))
        for at in range(end - end % LANES, stop, LANES):
            store(scores + at, select(lane_numbers() < end - at, load(scores + at), -math.inf))
        peaks, totals = splat(-math.inf), splat(0)
        for at in range(start, stop, LANES):
            peaks = maximum(peaks, load(scores + at))
        peak = max_lanes(peaks) * factor
        for at in range(start, stop, LANES):
            weights = weight_of(fma(load(scores + at), factor, -peak))
            totals += weights
            store(shares + at, rounded(weights))
        partial[_PEAK], partial[_TOTAL] = peak, sum_lanes(totals)

    def attend(a: _Attend, item: int, scratch: Bytes) -> None:
        cache, sharing, size = a.cache, a.sharing, a.partial_size
        sequence = _sequence_of(a, item)
        item -= a.first_items[sequence]
        per_head = (a.first_items[sequence + 1] - a.first_items[sequence]) // cache.heads
        head, part = divmod(item, per_head)
        split = a.first_partials[sequence] >= 0
        first_row = 0 if split else part * a.block
        end_row = min(first_row + a.block, _rows(a, sequence))
        count = (end_row - first_row) * sharing  # of queries: row by row, then head by head
        oldest, end = _visible(a, sequence, first_row, end_row)
        first_span = oldest // SPAN + (part if split else 0)
        end_span = first_span + 1 if split else (end - 1) // SPAN + 1
        pages = a.pages + a.page_starts[sequence]

        depth = -(-cache.key_size // LANES) * LANES
        table = bitcast(scratch, int64)
        upcoming = table + 2 * GROUPS
        scores = bitcast(upcoming + 2 * GROUPS, float32)
        shares = bitcast(scores + HEIGHT * SPAN, operand)
        fresh = bitcast(shares + HEIGHT * SPAN, float32)
        queries = bitcast(fresh + HEIGHT * size, operand)
        merged = bitcast(queries + (count + count % 2) * depth, float32)
        spare = bitcast(merged + count * size, uint8)
        if split:
            merged = a.partials + (a.first_partials[sequence] + item * count * size)

        for index in range(end_row - first_row):
            q = row(a.q, a.row_starts[sequence] + first_row + index)
            for member in range(sharing):
                query, source = (
                    index * sharing + member,
                    q + (head * sharing + member) * cache.key_size,
                )
                _clear(a, merged + query * size)
                for at in range(0, depth, LANES):
                    store(
                        queries + (query * depth + at),
                        rounded(load(source + at, cache.key_size - at)),
                    )

        for span in range(first_span, end_span):
            base = span * SPAN
            low, high = max(oldest, base), min(end, base + SPAN)
            find_span(cache, pages, head, low, high, table)
            repair(cache, pages, head, low, high, table, spare)
            # What this thread most likely reads next: the next span, or the next head's first.
            later, later_head = (
                (high, head) if high < end else (oldest, min(head + 1, cache.heads - 1))
            )
            find_span(
                cache, pages, later_head, later, min(end, later - later % SPAN + SPAN), upcoming
            )

            for top in range(0, count, HEIGHT):
                rows, ahead = min(HEIGHT, count - top), upcoming if top == 0 else table
                index, member = divmod(top, sharing)
                index += first_row
                low, high = _visible(
                    a, sequence, index, first_row + (top + rows - 1) // sharing + 1
                )
                groups = max(low - base, 0) // LANES, -(-min(high - base, SPAN) // LANES)
                if groups[0] >= groups[1]:
                    continue
                for group in range(groups[0] - groups[0] % VECTORS, groups[1], VECTORS):
                    times_keys(
                        rows, queries + top * depth, depth, table + group, ahead + group,
                        cache.key_size, scores + group * LANES,
                    )  # fmt: skip
                for at in range(rows):
                    low, high = _visible(a, sequence, index, index + 1)
                    low, high = max(low - base, 0), min(high - base, SPAN)
                    fresh[at * size + _TOTAL] = 0
                    if low < high:
                        weigh(
                            a,
                            scores + at * SPAN,
                            shares + at * SPAN,
                            groups,
                            low,
                            high,
                            fresh + at * size,
                        )
                    index, member = (index + 1, 0) if member + 1 == sharing else (index, member + 1)
                for channel in range(0, cache.value_size, PANEL):
                    times_values(
                        rows, shares, table, ahead, groups, cache.value_size, channel,
                        fresh + _VALUES, size,
                    )  # fmt: skip
                for at in range(rows):
                    _merge(a, merged + (top + at) * size, fresh + at * size)

        if not split:
            for index in range(end_row - first_row):
                for member in range(sharing):
                    partial = merged + (index * sharing + member) * size
                    _finish(
                        a,
                        partial,
                        a.row_starts[sequence] + first_row + index,
                        head * sharing + member,
                    )

    return Kernel(_plan_attention, attend)


def _plan_merge(a: _Attend, threads: int) -> int:
    for sequence in range(a.sequences[0]):
        if a.first_partials[sequence] >= 0:
            return a.sequences[0] * a.cache.heads
    return 0


def _merge_spans(a: _Attend, item: int, scratch: Bytes) -> None:
    sequence, head = divmod(item, a.cache.heads)
    if a.first_partials[sequence] < 0:
        return
    spans, count = _span_count(a, sequence), _rows(a, sequence) * a.sharing
    partials = a.partials + (a.first_partials[sequence] + head * spans * count * a.partial_size)
    merged = bitcast(scratch, float32)
    for query in range(count):
        _clear(a, merged)
        for span in range(spans):
            _merge(a, merged, partials + (span * count + query) * a.partial_size)
        index, member = divmod(query, a.sharing)
        _finish(a, merged, a.row_starts[sequence] + index, head * a.sharing + member)


_MERGE = Kernel(_plan_merge, _merge_spans)
