"""One paged attention kernel for prompts, decoding and verification alike.

A query's result is a function of its keys alone. Blocks of keys lie at absolute positions, a block
that a query cannot see leaves its sums exactly as they were, and spans (see `attention_plan`) are
merged by the same arithmetic whether one program summed them or many.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.specs import Attention, PagedCache
from samewise.ops.triton import attention_plan
from samewise.ops.triton.elementwise import decode_e4m3, dot, tanh
from samewise.ops.triton.launch import begin, launch
from samewise.ops.triton.tiles import AttentionTile

_SPAN = tl.constexpr(attention_plan.SPAN)
_TASK_FIELDS = tl.constexpr(attention_plan.TASK_FIELDS)
_MERGE_FIELDS = tl.constexpr(attention_plan.MERGE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)  # the peak of no scores; -inf would give NaN when subtracted
_MERGED_AT_ONCE = tl.constexpr(8)


def attention(
    q: Tensor,
    cache: PagedCache,
    pages: Tensor,
    spec: Attention,
    plan: attention_plan.Plan,
    tiles: tuple[AttentionTile, AttentionTile],
) -> Tensor:
    declared, value_size = cache.declared, cache.declared.value_size
    out = q.new_empty(len(q), spec.heads * value_size)
    sums = q.new_empty(plan.partials, spec.heads, value_size, dtype=torch.float32)
    statistics = q.new_empty(plan.partials, spec.heads, 2, dtype=torch.float32)
    own_size = declared.key_size - (value_size if declared.value_in_key else 0)
    own_block, value_block = (max(triton.next_power_of_2(n), 16) for n in (own_size, value_size))
    for tasks, tile in ((plan.many, tiles[1]), (plan.few, tiles[0])):
        if programs := len(tasks) // attention_plan.TASK_FIELDS * declared.heads:
            launch(
                _attend, (programs,), q, cache.keys, cache.values, pages, tasks, spec.sinks,
                out, sums, statistics, q.stride(0), float(spec.scale), spec.soft_cap, spec.window,
                spec.causal, spec.heads, declared.heads, cache.page_size,
                declared.key_size, own_size, own_block, value_size, value_block,
                tile.queries, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
    together = max(512 // value_block, 1)
    launch(
        _merge_spans,
        (len(plan.merges) // attention_plan.MERGE_FIELDS, triton.cdiv(spec.heads, together)),
        plan.merges, sums, statistics, spec.sinks, out,
        spec.heads, value_size, value_block, together,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tasks"])
def _attend(
    q, keys, values, pages, tasks, sinks, out, sums, statistics, q_stride, scale, soft_cap, window,
    CAUSAL: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    KEY: tl.constexpr, OWN: tl.constexpr, OWN_BLOCK: tl.constexpr,
    VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Without `values`, a key is its OWN channels and then the value."""
    task, kv_head = tasks + tl.program_id(0) // KV_HEADS * _TASK_FIELDS, tl.program_id(0) % KV_HEADS
    first, end, first_row = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    start, pages = tl.load(task + 3), pages + tl.load(task + 4)
    low, high = tl.load(task + 5), tl.load(task + 6)
    partial, spans = tl.load(task + 7), tl.load(task + 8)
    if end == 0 and tl.program_id(0) > 0:
        return  # it reads nothing, and program 0 keeps the kernels in order
    begin()

    GROUP: tl.constexpr = HEADS // KV_HEADS
    queries = first + tl.arange(0, QUERIES)[:, None]
    live, row, head = queries < end, queries // GROUP, kv_head * GROUP + queries % GROUP
    i, j = tl.arange(0, OWN_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    q += (first_row + row).to(tl.int64) * q_stride + head * KEY
    query = tl.load(q + i, live & (i < OWN), 0.0)
    if values is None:
        latent_query = tl.load(q + OWN + j, live & (j < VALUE), 0.0)
    factor = scale * _LOG2_E if soft_cap is None else soft_cap * _LOG2_E

    peak, mass, total = _empty(QUERIES, VALUE_BLOCK)
    span_peak, span_mass, span_total = _empty(QUERIES, VALUE_BLOCK)
    span = (tl.sqrt(low // _SPAN * 8 + 5.0).to(tl.int32) - 1) // 2
    for block in range(low // KEYS * KEYS, high, KEYS):
        positions = block + tl.arange(0, KEYS)
        written = (positions >= low) & (positions < high)
        page = tl.load(pages + positions // PAGE, written, 0)
        entries = ((page * KV_HEADS + kv_head) * PAGE + positions % PAGE)[:, None].to(tl.int64)
        key = _read(keys + entries * KEY + i, written[:, None] & (i < OWN), query.dtype)
        scores = dot(query, key.T, tl.zeros([QUERIES, KEYS], tl.float32))
        filled = written[:, None] & (j < VALUE)
        if values is None:
            value = _read(keys + entries * KEY + OWN + j, filled, query.dtype)
            scores = dot(latent_query, value.T, scores)
        else:
            value = _read(values + entries * VALUE + j, filled, query.dtype)
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap))

        distance = start + row - positions[None, :]
        visible = distance >= 0 if CAUSAL else positions[None, :] < high
        if window is not None:
            visible &= tl.abs(distance) < window
        scores = tl.where(visible, scores * factor, -float("inf"))
        higher = tl.maximum(span_peak, tl.max(scores, 1, keep_dims=True))
        shares, kept = tl.exp2(scores - higher), tl.exp2(span_peak - higher)
        span_peak, span_mass = higher, tl.fma(span_mass, kept, _exact_sum(shares))
        span_total = dot(shares.to(query.dtype), value, span_total * kept)

        if block + KEYS == (span + 1) * (span + 2) * (_SPAN // 2):
            peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)
            span_peak, span_mass, span_total = _empty(QUERIES, VALUE_BLOCK)
            span += 1
    peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)

    if spans == 0:
        target = out + ((first_row + row).to(tl.int64) * HEADS + head) * VALUE + j
        tl.store(target, _normalize(peak, mass, total, sinks, head), live & (j < VALUE))
    else:
        place = (partial + row * spans) * HEADS + head
        tl.store(statistics + 2 * place, peak, live)
        tl.store(statistics + 2 * place + 1, mass, live)
        tl.store(sums + place * VALUE + j, total, live & (j < VALUE))


@triton.jit(do_not_specialize=["merges"])
def _merge_spans(
    merges, sums, statistics, sinks, out,
    HEADS: tl.constexpr, VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    merges += tl.program_id(0) * _MERGE_FIELDS
    row, partial, spans = tl.load(merges), tl.load(merges + 1), tl.load(merges + 2)
    begin()
    if spans == 0:
        return
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    j, counts = tl.arange(0, VALUE_BLOCK)[None, :], tl.where(head < HEADS, spans, 0)
    peak, mass, total = _empty(TOGETHER, VALUE_BLOCK)
    for first in range(0, spans, _MERGED_AT_ONCE):
        for more in tl.static_range(_MERGED_AT_ONCE):  # unrolled, so that the loads overlap
            place, held = (partial + first + more) * HEADS + head, first + more < counts
            span_peak = tl.load(statistics + 2 * place, held, _LOWEST)
            span_mass = tl.load(statistics + 2 * place + 1, held, 0.0)
            span_total = tl.load(sums + place * VALUE + j, held & (j < VALUE), 0.0)
            peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)
    target = out + (row.to(tl.int64) * HEADS + head) * VALUE + j
    result = _normalize(peak, mass, total, sinks, head % HEADS)
    tl.store(target, result, (head < HEADS) & (j < VALUE))


@triton.jit
def _read(source, mask, DTYPE: tl.constexpr):
    stored = tl.load(source, mask, 0)
    if stored.dtype == tl.uint8:
        stored = decode_e4m3(stored).to(DTYPE)
    return stored


@triton.jit
def _exact_sum(shares):
    """Row sums of numbers in [0, 1], in fixed point: a float sum would follow the tile's layout."""
    units = (shares + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1, keep_dims=True).to(tl.float32) * 2.0**-23


@triton.jit
def _empty(QUERIES: tl.constexpr, VALUES: tl.constexpr):
    """The largest score, the sum of the shares below it, and the sum of their values."""
    peak = tl.full([QUERIES, 1], _LOWEST, tl.float32)
    return peak, tl.zeros([QUERIES, 1], tl.float32), tl.zeros([QUERIES, VALUES], tl.float32)


@triton.jit
def _merge(peak, mass, total, span_peak, span_mass, span_total):
    """Add a span to those before it. If either is empty, the other comes out unchanged."""
    higher = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(span_peak - higher)
    return higher, tl.fma(mass, old, span_mass * new), tl.fma(total, old, span_total * new)


@triton.jit
def _normalize(peak, mass, total, sinks, head):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * _LOG2_E - peak)
    return total * (1 / mass)
