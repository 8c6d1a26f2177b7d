"""The gated delta rule and the Mamba-2 scan: one float32 recurrence, a token at a time.

    S = decay * S;  S += key (strength * (value - S'key))';  out = S'query + skip * value

Mamba-2 leaves out `S'key`, and the delta rule `skip`. A work item takes one tile of a state (all
key channels of some value channels) through all of a sequence's rows, so the tile stays in the
first-level cache. A slot holds its tiles end to end.
"""

import math
from functools import cache
from typing import NamedTuple

from numba.types import float32
from torch import Tensor

from samewise.contracts.cache import NULL_SLOT
from samewise.ops.batch import StateSpans
from samewise.ops.cpu.arguments import Bytes, Floats, Rows, present, row
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import exp, sigmoid
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.spans import Spans, plan_spans, split_states
from samewise.ops.cpu.staging import Staged, Variable, loop, primitive
from samewise.ops.cpu.vectors import (
    LANES,
    SUM_VECTORS,
    bitcast,
    fma,
    load,
    prefetch,
    splat,
    sqrt,
    store,
    sum_lanes,
)
from samewise.ops.specs import Decay

_TILE_BYTES = 32 << 10
_ROWS_AHEAD = 4


class _Scan(NamedTuple):
    spans: Spans
    query: Rows
    key: Rows
    value: Rows
    dt: Rows
    beta: Rows
    skip: Floats
    rate: Floats
    bias: Floats
    least_step: float
    greatest_step: float
    key_size: int
    value_size: int
    out: Rows


def scan(
    launcher: Launcher,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    decay: Decay,
    states: Tensor,
    spans: StateSpans,
    beta: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """The delta rule if `beta` is given, and Mamba-2 if `skip` is."""
    _, heads, key_size, value_size = states.shape
    widest = min(SUM_VECTORS // 6, _TILE_BYTES // (4 * LANES * key_size))
    vectors = next((n for n in (4, 2) if n <= widest and value_size % (n * LANES) == 0), 1)
    tiles = -(-value_size // (vectors * LANES))
    out = launcher.empty(*value.shape)
    arguments = _Scan(
        *(split_states(states, spans, heads * tiles), query, key, value, dt, beta, skip),
        *(decay.rate, decay.bias, *decay.limits, key_size, value_size, out),
    )
    launcher.launch(_scan_kernel(beta is not None, vectors), arguments)
    return out


@helper
def _step(a: _Scan, index: int, head: int) -> float:
    x = row(a.dt, index)[head] + a.bias[head]
    softplus = x if x > 20 else math.log1p(exp(x))
    return min(max(softplus, a.least_step), a.greatest_step)


@helper
def _fetch_row(a: _Scan, index: int, head: int, keys: int, values: int, width: int) -> None:
    """Rows lie too far apart for the hardware to see them coming."""
    prefetch(row(a.dt, index) + head)
    if present(a.beta):
        prefetch(row(a.beta, index) + head)
    for at in range(keys, keys + a.key_size, LANES):
        prefetch(row(a.query, index) + at)
        prefetch(row(a.key, index) + at)
    for at in range(values, values + width, LANES):
        prefetch(row(a.value, index) + at)
        prefetch(row(a.out, index) + at)


@helper
def _inverse_length(x: Floats, size: int) -> float:
    squares = splat(0)
    for at in range(0, size, LANES):
        part = load(x + at, size - at)
        squares = fma(part, part, squares)
    return float32(1) / sqrt(sum_lanes(squares) + float32(1e-6))


@cache
def _scan_kernel(delta: bool, vectors: int) -> Kernel:
    offsets = range(0, vectors * LANES, LANES)

    def load_line(pointer: Staged, width: Staged) -> list[Staged]:
        """Only a tile of one vector can be partial."""
        return [load(pointer + at, width if vectors == 1 else None) for at in offsets]

    def store_line(pointer: Staged, line: list[Staged], width: Staged) -> None:
        for at, part in zip(offsets, line, strict=True):
            store(pointer + at, part, width if vectors == 1 else None)

    def zeros() -> list[Variable]:
        return [Variable(splat(0.0)) for _ in offsets]

    def accumulate(sums: list[Variable], line: list[Staged], factor: Staged) -> None:
        for total, part in zip(sums, line, strict=True):
            total.value = fma(part, factor, total.value)

    @primitive
    def recall(state: Staged, key: Staged, shape: Staged) -> Staged:
        """S'key, in the order in which `advance` sums it."""
        (height, width), sums = shape, zeros()
        for at in loop(0, height if delta else 0):
            accumulate(sums, load_line(state + at * width, width), key[at])
        return [total.value for total in sums]

    @primitive
    def advance(
        tiles: Staged, shape: Staged, rows: Staged, factors: Staged, held: Staged
    ) -> Staged:
        """One token in one pass, which also reads the new state with the next token's key."""
        (source, target, ahead), (height, width) = tiles, shape
        query, key, next_key, value, out = rows
        kept, strength, key_scale, out_scale = factors
        values = load_line(value, width)
        written = values
        if delta:
            written = [fma(x, -(kept * key_scale), v) for x, v in zip(held, values, strict=True)]
        written = [x * (strength * key_scale) for x in written]
        results, recalled = zeros(), zeros()
        for at in loop(0, height):
            old, factor = load_line(source + at * width, width), key[at]
            line = [fma(x, kept, w * factor) for x, w in zip(old, written, strict=True)]
            accumulate(results, line, query[at])
            if delta:
                accumulate(recalled, line, next_key[at])
            store_line(target + at * width, line, width)
            for offset in offsets:
                prefetch(ahead + (at * width + offset))
        line = [
            total.value * out_scale if delta else fma(v, out_scale, total.value)
            for total, v in zip(results, values, strict=True)
        ]
        store_line(out, line, width)
        return [total.value for total in recalled]

    def scan(a: _Scan, item: int, scratch: Bytes) -> None:
        spans, size, heads = a.spans, a.key_size, a.dt.width
        sequence, part = divmod(item, spans.parts)
        start, end = spans.starts[sequence], spans.starts[sequence] + spans.counts[sequence]
        if start == end:
            return
        head, tile = divmod(part, spans.parts // heads)
        keys = head // (heads * size // a.key.width) * size
        values = head * a.value_size + tile * vectors * LANES
        width = min(vectors * LANES, (head + 1) * a.value_size - values)
        slots, shape = spans.states + values * size, (size, width)

        state = slots + spans.sources[sequence] * spans.slot_size
        following = state + size * width
        held = recall(state, row(a.key, start) + keys, shape)
        for index in range(start, end):
            query, key = row(a.query, index) + keys, row(a.key, index) + keys
            _fetch_row(a, index + _ROWS_AHEAD, head, keys, values, width)
            step = _step(a, index, head)
            kept = exp(a.rate[head] * step)
            if delta:
                out_scale = _inverse_length(query, size) / sqrt(float32(size))
                strength = sigmoid(row(a.beta, index)[head])
                factors = kept, strength, _inverse_length(key, size), out_scale
            else:
                factors = kept, step, float32(1), a.skip[head]

            save = spans.saves[index]
            saved = slots + save * spans.slot_size
            target = bitcast(scratch, float32) if save == NULL_SLOT else saved
            ahead = following if index + 1 == end else target
            next_key = row(a.key, min(index + 1, end - 1)) + keys
            rows = query, key, next_key, row(a.value, index) + values, row(a.out, index) + values
            held = advance((state, target, ahead), shape, rows, factors, held)
            state = target

    return Kernel(plan_spans, scan)
