"""Paged attention.

A query's result is the merge, in order, of a partial softmax for each span of keys. That is the
same arithmetic whether one work item runs through the spans or each span is an item.
"""

import math
import operator
from functools import cache

import torch
from numba.types import float32, int64, uint8
from torch import Tensor

from samewise.ops.batch import Batch
from samewise.ops.cpu.arguments import Bytes, Floats, Longs, present, row
from samewise.ops.cpu.attention_plan import (
    SPLIT_FLOATS,
    Attend,
    Item,
    find_item,
    locate_query,
    plan_attention,
    plan_merge,
    row_count,
    span_count,
    visible_columns,
)
from samewise.ops.cpu.cache import page_map, store_of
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
    prefetch,
    select,
    splat,
    store,
    sum_lanes,
)
from samewise.ops.specs import Attention, PagedCache

_BLOCK_QUERIES = 96
_ROWS_AHEAD = 4
_UNLIMITED = 1 << 40

# A partial softmax is a run of floats: the largest score (in powers of two), a vector whose lanes
# add up to the weights relative to it, and from `_VALUES` on the weighted sum of the values.
_PEAK, _TOTALS, _VALUES = 0, LANES, 2 * LANES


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
    arguments = Attend(
        *(batch.sequences, batch.row_starts, batch.lengths, batch.page_starts),
        *(page_map(cache, batch).pages, q, store_of(cache, element)),
        *(sharing, max(_BLOCK_QUERIES // sharing, 1), reach, 0 if spec.causal else reach),
        *(spec.scale, spec.soft_cap or 0.0, spec.sinks),
        _VALUES + round_up(declared.value_size, PANEL),
        *(plan[0], plan[1], launcher.empty(SPLIT_FLOATS), out),
    )
    launcher.launch(_attend_kernel(element, declared.value_in_key), arguments)
    launcher.launch(_MERGE, arguments)
    return out


@helper
def _clear(a: Attend, partial: Floats) -> None:
    for at in range(0, a.partial_size, LANES):
        store(partial + at, splat(0))
    partial[_PEAK] = -math.inf


@helper
def _merge(a: Attend, into: Floats, new: Floats) -> None:
    if new[_PEAK] == -math.inf:  # the query sees nothing of this span
        return
    peak = maximum(into[_PEAK], new[_PEAK])
    factors = exp2(select(lane_numbers() == 0, into[_PEAK], new[_PEAK]) - peak)
    into[_PEAK] = peak
    for at in range(_TOTALS, _VALUES + a.cache.value_size, LANES):
        store(into + at, fma(load(new + at), factors[1], load(into + at) * factors[0]))


@helper
def _finish(a: Attend, partial: Floats, index: int, head: int) -> None:
    total, size = sum_lanes(load(partial + _TOTALS)), a.cache.value_size
    if present(a.sinks):
        total += exp2(minimum(a.sinks[head] * float32(LOG2_E) - partial[_PEAK], 127.0))
    out, factor = row(a.out, index) + head * size, float32(1) / total
    for at in range(0, size, LANES):
        store(out + at, load(partial + (_VALUES + at)) * factor, size - at)


@helper
def _find_following(a: Attend, item: Item, number: int, first: int, table: Longs) -> None:
    """Find the span that this thread is likely to read after the one that ends at `first`."""
    if first == item.end:
        item = find_item(a, min(number + 1, a.first_items[a.sequences[0]] * a.cache.heads - 1))
        first = item.first
    end = min(item.end, first - first % LANES + PANEL)
    for entry in range(VECTORS):
        table[entry] = address_of(a.cache.data)
    find_span(a.cache, a.pages + a.page_starts[item.sequence], item.head, first, end, table)


@helper
def _depth(a: Attend) -> int:
    return -(-a.cache.key_size // LANES) * LANES


@helper
def _peak(a: Attend, scores: Floats, first: int, end: int) -> float:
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
        return in_pairs(operator.add, weights)

    @helper
    def attend_tile(a, item, top, rows, span, queries, table, scores, merged):  # type: ignore[no-untyped-def]
        """Merge the positions `span` into the results of queries `top` to `top + rows`."""
        base, depth, size = span[0] - span[0] % SPAN, _depth(a), a.partial_size
        index, member = divmod(item.first_row * a.sharing + top, a.sharing)
        first, end = visible_columns(
            a, item, index, index + (member + rows - 1) // a.sharing + 1, base
        )
        if first >= end:
            return
        groups, column = group_count(first, end), first - first % LANES
        keys = table + (first // LANES - span[0] % SPAN // LANES)
        values = keys + group_count(span[0], span[1])
        shares = bitcast(scores + HEIGHT * SCORES, operand)
        fresh = bitcast(shares + HEIGHT * SPAN, float32)
        for group in range(0, groups, VECTORS):
            out = scores + (column + group * LANES)
            times_keys(rows, queries + top * depth, depth, keys + group, a.cache.key_size, out, top)
        # Row after row in each of two loops, so that their long chains of operations overlap.
        factor = (a.soft_cap if a.soft_cap else a.scale) * float32(LOG2_E)
        for at in range(rows):
            first, end = visible_columns(a, item, index, index + 1, base)
            fresh[at * size + _PEAK] = _peak(a, scores + at * SCORES, first, end) * factor
            index, member = (index + 1, 0) if member + 1 == a.sharing else (index, member + 1)
        for at in range(rows):
            partial = fresh + at * size
            its_scores, its_shares = scores + at * SCORES, shares + at * SPAN
            store(partial + _TOTALS, weigh(its_scores, factor, partial[_PEAK], its_shares))
        out, channels = fresh + _VALUES, a.cache.value_size
        for channel in range(0, channels, PANEL):
            times_values(rows, shares + column, values, groups, channels, channel, out, size, top)
        for at in range(rows):
            _merge(a, merged + (top + at) * size, fresh + at * size)

    def attend(a: Attend, number: int, scratch: Bytes) -> None:
        cache, depth, size, item = a.cache, _depth(a), a.partial_size, find_item(a, number)
        count = (item.end_row - item.first_row) * a.sharing  # of queries, row by row
        # Scratch has a span's table, a tile's scores, shares and results, and the item's own data.
        table = bitcast(scratch, int64)
        tile = bitcast(table + TABLE, float32)
        queries = bitcast(tile + HEIGHT * (SCORES + SPAN + size), operand)
        merged = bitcast(queries + (count + count % 2) * depth, float32)
        spare = bitcast(merged + count * size, uint8)
        if item.partials >= 0:
            merged = a.partials + item.partials

        for query in range(count):
            index, head = locate_query(a, item, query)
            source = row(a.q, index) + head * cache.key_size
            later = row(a.q, index + _ROWS_AHEAD) + head * cache.key_size
            for at in range(0, depth, LANES):
                prefetch(later + at)
                part = load(source + at, cache.key_size - at)
                store(queries + (query * depth + at), rounded(part))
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
            index, head = locate_query(a, item, query)
            _finish(a, merged + query * size, index, head)

    return Kernel(plan_attention, attend)


def _merge_spans(a: Attend, item: int, scratch: Bytes) -> None:
    sequence, head = divmod(item, a.cache.heads)
    if a.first_partials[sequence] < 0:
        return
    spans, count = span_count(a, sequence), row_count(a, sequence) * a.sharing
    partials = a.partials + (a.first_partials[sequence] + head * spans * count * a.partial_size)
    merged = bitcast(scratch, float32)
    for query in range(count):
        _clear(a, merged)
        for span in range(spans):
            _merge(a, merged, partials + (span * count + query) * a.partial_size)
        index, member = divmod(query, a.sharing)
        _finish(a, merged, a.row_starts[sequence] + index, head * a.sharing + member)


_MERGE = Kernel(plan_merge, _merge_spans)
