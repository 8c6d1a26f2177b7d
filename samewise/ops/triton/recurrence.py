"""The gated delta rule and the Mamba-2 scan: one float32 recurrence, a token at a time.

    S = decay * S;  S += key (strength * (value - S'key))';  out = S'query + skip * value

Mamba-2 leaves out `S'key`, and the delta rule `skip`. The scan waits on each token's result, so
all that does not depend on the state is worked out beforehand, for every row at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.batch import StateSpans
from samewise.ops.specs import Decay
from samewise.ops.triton.launch import begin, launch


class ScanTile(NamedTuple):
    """A warp keeps `values` channels of a state in registers. The bits depend on these."""

    values: int = 4
    run: int = 32  # adjacent key channels that are spread over threads; the rest are in registers
    stages: int = 4  # tokens whose operands are on their way


TILE = ScanTile()
MAX_PROGRAMS = 16384  # beyond this, a program takes several sequences in turn


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor,
    decay: Decay,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    return _recur(q, k, v, dt, beta, None, decay, states, spans)


def mamba2(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    skip: Tensor,
    decay: Decay,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    return _recur(c, b, x, dt, None, skip, decay, states, spans)


def _recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    skip: Tensor | None,
    decay: Decay,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    rows = len(v)
    _, heads, key_size, value_size = states.shape
    groups = k.shape[1] // key_size
    key_block = max(triton.next_power_of_2(key_size), TILE.run)
    value_block = max(triton.next_power_of_2(value_size), TILE.values)
    sizes = (heads, groups, key_size, value_size, key_block, value_block)

    keys = v.new_empty(rows, groups, 2, key_block, dtype=torch.float32)
    values = v.new_empty(rows, heads, value_block, dtype=torch.float32)
    steps = v.new_empty(rows, heads, 2, dtype=torch.float32)
    launch(
        _prepare, (rows, heads),
        q, k, v, dt, beta, decay.rate, decay.bias, keys, values, steps,
        q.stride(0), k.stride(0), v.stride(0), dt.stride(0), 0 if beta is None else beta.stride(0),
        *decay.limits, *sizes, num_warps=1,
    )  # fmt: skip

    out = v.new_empty(v.shape)
    tiles = triton.cdiv(value_size, TILE.values)
    lanes = min(len(spans.starts), rows, triton.cdiv(MAX_PROGRAMS, tiles * heads))
    launch(
        _scan, (tiles, heads, lanes),
        keys, values, steps, skip, states, out,
        spans.sequences, spans.starts, spans.counts, spans.sources, spans.saves,
        states.stride(0), *sizes, *TILE, num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _softplus(x):
    # log(1 + e) alone loses the small steps of slow heads; the ratio cancels that rounding.
    e = tl.exp(-tl.abs(x))
    rounded = (1 + e) - 1
    ratio = e / tl.where(rounded == 0, 1.0, rounded)
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, e, tl.log(1 + e) * ratio)


@triton.jit
def _prepare(
    q, k, v, dt, beta, rate, bias, keys, values, steps,
    q_stride, k_stride, v_stride, dt_stride, beta_stride, low, high,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """One head's operands for one row, in float32 and padded with zeros."""
    begin()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    step = _softplus(tl.load(dt + row * dt_stride + head).to(tl.float32) + tl.load(bias + head))
    step = tl.minimum(tl.maximum(step, low), high)
    strength = step
    if beta is not None:
        strength = tl.sigmoid(tl.load(beta + row * beta_stride + head).to(tl.float32))
    steps += (row * HEADS + head) * 2
    tl.store(steps, tl.exp(tl.load(rate + head) * step))
    tl.store(steps + 1, strength)

    j = tl.arange(0, VALUE_BLOCK)
    value = tl.load(v + row * v_stride + head * VALUE_SIZE + j, j < VALUE_SIZE, 0.0)
    tl.store(values + (row * HEADS + head) * VALUE_BLOCK + j, value.to(tl.float32))

    if head < GROUPS:
        i = tl.arange(0, KEY_BLOCK)
        key = tl.load(k + row * k_stride + head * KEY_SIZE + i, i < KEY_SIZE, 0.0).to(tl.float32)
        query = tl.load(q + row * q_stride + head * KEY_SIZE + i, i < KEY_SIZE, 0.0).to(tl.float32)
        if beta is not None:
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * KEY_SIZE**-0.5
        keys += (row * GROUPS + head) * 2 * KEY_BLOCK
        tl.store(keys + i, key)
        tl.store(keys + KEY_BLOCK + i, query)


@triton.jit
def _read(state, key):
    return tl.sum(tl.sum(state * key, 0), 1)


@triton.jit
def _scan(
    keys, values, steps, skip, states, out, sequences, starts, counts, sources, saves, slot_stride,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    VALUES: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A slot holds `[head, value, key]`. No other program touches this one's part of it."""
    begin()
    head = tl.program_id(1)
    group = head // (HEADS // GROUPS)
    j = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    i = tl.arange(0, KEY_BLOCK // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    states += (head * VALUE_SIZE + j[None, :, None]) * KEY_SIZE + i
    inside = (i < KEY_SIZE) & (j[None, :, None] < VALUE_SIZE)
    if skip is not None:
        passed = tl.load(skip + head)

    for sequence in range(tl.program_id(2), tl.load(sequences), tl.num_programs(2)):
        start, count = tl.load(starts + sequence), tl.load(counts + sequence)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(states + source * slot_stride, inside, 0.0)
        for index in tl.range(start, start + count, num_stages=STAGES):
            row = tl.cast(index, tl.int64)
            save = tl.load(saves + row)
            key = tl.load(keys + (row * GROUPS + group) * 2 * KEY_BLOCK + i)
            query = tl.load(keys + (row * GROUPS + group) * 2 * KEY_BLOCK + KEY_BLOCK + i)
            value = tl.load(values + (row * HEADS + head) * VALUE_BLOCK + j)
            kept = tl.load(steps + (row * HEADS + head) * 2)
            strength = tl.load(steps + (row * HEADS + head) * 2 + 1)

            written = value
            if skip is None:
                written = tl.fma(-kept, _read(state, key), value)
            state = tl.fma(key, (strength * written)[None, :, None], state * kept)
            result = _read(state, query)
            if skip is not None:
                result = tl.fma(value, passed, result)
            tl.store(out + (row * HEADS + head) * VALUE_SIZE + j, result, j < VALUE_SIZE)
            if save != 0:
                tl.store(states + save.to(tl.int64) * slot_stride, state, inside)
