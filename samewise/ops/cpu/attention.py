"""Paged attention.

A query's result is the merge, in order, of a partial softmax for each span of keys. A work item
is a block of queries and one KV head. When a sequence has too few queries to occupy the threads,
each span is an item instead, and a second kernel does the same merges afterwards.
"""

import math
import operator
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
from samewise.ops.cpu.keyspans import (
    SCORES,
    SPAN,
    TABLE,
    find_span,
    group_count,
    span_products,
    span_repairer,
)
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.memory import round_up
from samewise.ops.cpu.staging import Staged, primitive
from samewise.ops.cpu.tile import HEIGHT, PANEL, VECTORS, Element, round_operand
from samewise.ops.cpu.vectors import (
    LANES,
    address_of,
    bitcast,
    fma,
    in_pairs,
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
    first_items: Longs  # [S + 1] among those of one KV head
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
        items += spans if split else -(-rows // a.block)
        used += needed if split else 0
    a.first_items[a.sequences[0]] = items
    return items * a.cache.heads  # head by head: sequences may share the keys of a prefix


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
    if new[_PEAK] == -math.inf:  # the query sees nothing of this span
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


class _Item(NamedTuple):
    sequence: int
    head: int
    first_row: int  # within the sequence
    end_row: int
    first: int  # the positions that it reads
    end: int
    partials: int  # where its results go in `_Attend.partials`, or -1 if they are final


@helper
def _item(a: _Attend, item: int) -> _Item:
    head, item = divmod(item, a.first_items[a.sequences[0]])
    sequence = _sequence_of(a, item)
    part, rows = item - a.first_items[sequence], _rows(a, sequence)
    if a.first_partials[sequence] < 0:
        first_row, end_row = part * a.block, min((part + 1) * a.block, rows)
        first, end = _visible(a, sequence, first_row, end_row)
        return _Item(sequence, head, first_row, end_row, first, end, -1)
    first, end = _visible(a, sequence, 0, rows)
    base = (first // SPAN + part) * SPAN
    partials = (head * _span_count(a, sequence) + part) * rows * a.sharing * a.partial_size
    partials += a.first_partials[sequence]
    return _Item(sequence, head, 0, rows, max(first, base), min(end, base + SPAN), partials)


@helper
def _find_following(a: _Attend, item: _Item, number: int, first: int, table: Longs) -> None:
    """Find the span that this thread is likely to read after the one that ends at `first`."""
    if first == item.end:
        item = _item(a, min(number + 1, a.first_items[a.sequences[0]] * a.cache.heads - 1))
        first = item.first
    end = min(item.end, first - first % LANES + PANEL)
    for entry in range(VECTORS):
        table[entry] = address_of(a.cache.data)
    find_span(a.cache, a.pages + a.page_starts[item.sequence], item.head, first, end, table)


@helper
def _query(a: _Attend, item: _Item, query: int) -> tuple[int, int]:
    """Its row in the batch, and its head."""
    index, member = divmod(query, a.sharing)
    return a.row_starts[item.sequence] + item.first_row + index, item.head * a.sharing + member


@helper
def _depth(a: _Attend) -> int:
    return -(-a.cache.key_size // LANES) * LANES


@helper
def _columns(a: _Attend, item: _Item, first_row: int, end_row: int, base: int) -> tuple[int, int]:
    """What those rows see of the span at `base`."""
    first, end = _visible(a, item.sequence, first_row, end_row)
    return min(max(first - base, 0), SPAN), max(min(end - base, SPAN), 0)


@helper
def _peak(a: _Attend, scores: Floats, first: int, end: int) -> float:
    """Cap one query's scores, mask all but `first` to `end`, and return the largest."""
    if a.soft_cap:
        for at in range(first - first % LANES, end, LANES):
            store(scores + at, tanh(load(scores + at) * (a.scale / a.soft_cap)))
    for at in range(0, first, LANES):
        store(scores + at, select(lane_numbers() < first - at, -math.inf, load(scores + at)))
    for at in range(end - end % LANES, SPAN, LANES):
        store(scores + at, select(lane_numbers() < end - at, load(scores + at), -math.inf))
    return _largest(scores)


@primitive
def _largest(scores: Staged) -> Staged:
    return max_lanes(in_pairs(maximum, [load(scores + at) for at in range(0, SPAN, LANES)]))


@cache
def _attend_kernel(element: Element, value_in_key: bool) -> Kernel:
    operand, rounded = element.operand, round_operand(element)
    repair = span_repairer(element, value_in_key)
    times_keys, times_values = span_products(element)

    @primitive
    def weigh(scores: Staged, factor: Staged, peak: Staged, shares: Staged) -> Staged:
        degree = 6 if element.pair == 1 else 3  # bfloat16 rounds the weights more than this does
        columns = range(0, SPAN, LANES)
        weights = [exp2(fma(load(scores + at), factor, -peak), degree) for at in columns]
        for at, weight in zip(columns, weights, strict=True):
            store(shares + at, rounded(weight))
        return sum_lanes(in_pairs(operator.add, weights))

    @helper
    def attend_tile(a, item, top, rows, span, queries, table, scores, merged):  # type: ignore[no-untyped-def]
        """Merge the positions `span` into the results of queries `top` to `top + rows`."""
        base, depth, size = span[0] - span[0] % SPAN, _depth(a), a.partial_size
        index, member = divmod(item.first_row * a.sharing + top, a.sharing)
        first, end = _columns(a, item, index, index + (member + rows - 1) // a.sharing + 1, base)
        if first >= end:
            return
        groups, column = group_count(first, end), first - first % LANES
        keys = table + (first // LANES - span[0] % SPAN // LANES)
        values = keys + group_count(span[0], span[1])
        shares = bitcast(scores + HEIGHT * SCORES, operand)
        fresh = bitcast(shares + HEIGHT * SPAN, float32)
        for group in range(0, groups, VECTORS):
            out = scores + (column + group * LANES)
            times_keys(rows, queries + top * depth, depth, keys + group, a.cache.key_size, out)
        # Row after row in each of two loops, so that their long chains of operations overlap.
        factor = (a.soft_cap if a.soft_cap else a.scale) * float32(LOG2_E)
        for at in range(rows):
            first, end = _columns(a, item, index, index + 1, base)
            fresh[at * size + _PEAK] = _peak(a, scores + at * SCORES, first, end) * factor
            index, member = (index + 1, 0) if member + 1 == a.sharing else (index, member + 1)
        for at in range(rows):
            partial = fresh + at * size
            partial[_TOTAL] = weigh(
                scores + at * SCORES, factor, partial[_PEAK], shares + at * SPAN
            )
        for channel in range(0, a.cache.value_size, PANEL):
            out = fresh + _VALUES
            times_values(
                rows, shares + column, values, groups, a.cache.value_size, channel, out, size
            )
        for at in range(rows):
            _merge(a, merged + (top + at) * size, fresh + at * size)

    def attend(a: _Attend, number: int, scratch: Bytes) -> None:
        cache, depth, size, item = a.cache, _depth(a), a.partial_size, _item(a, number)
        count = (item.end_row - item.first_row) * a.sharing  # of queries, row by row
        table = bitcast(scratch, int64)
        tile = bitcast(table + TABLE, float32)
        queries = bitcast(tile + HEIGHT * (SCORES + SPAN + size), operand)
        merged = bitcast(queries + (count + count % 2) * depth, float32)
        spare = bitcast(merged + count * size, uint8)
        if item.partials >= 0:
            merged = a.partials + item.partials

        for query in range(count):
            index, head = _query(a, item, query)
            source = row(a.q, index) + head * cache.key_size
            for at in range(0, depth, LANES):
                store(
                    queries + (query * depth + at), rounded(load(source + at, cache.key_size - at))
                )
            _clear(a, merged + query * size)

        pages = a.pages + a.page_starts[item.sequence]
        for base in range(item.first - item.first % SPAN, item.end, SPAN):
            first, end = max(item.first, base), min(item.end, base + SPAN)
            find_span(cache, pages, item.head, first, end, table)
            repair(cache, pages, item.head, first, end, table, spare)
            _find_following(a, item, number, end, table + 2 * group_count(first, end))
            for top in range(0, count, HEIGHT):
                rows = min(HEIGHT, count - top)
                attend_tile(a, item, top, rows, (first, end), queries, table, tile, merged)

        for query in range(count if item.partials < 0 else 0):
            index, head = _query(a, item, query)
            _finish(a, merged + query * size, index, head)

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
