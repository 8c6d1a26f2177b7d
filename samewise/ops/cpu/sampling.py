"""The sampler that `reference.sampling` defines. A work item is a row of logits."""

import math
from typing import NamedTuple

import torch
from numba.types import float32, int32, int64, uint64
from torch import Tensor

from samewise.contracts.errors import ConfigError
from samewise.contracts.plan import MAX_TOP_LOGPROBS
from samewise.ops.batch import Sampled, SamplingBatch
from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Longs, Rows, row
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.functions import LOG2_E, exp, exp2
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.rowwise import RowItems, row_kernel
from samewise.ops.cpu.staging import Staged
from samewise.ops.cpu.threads import SCRATCH_BYTES
from samewise.ops.cpu.thresholds import depth_reaching, keep_between, mass
from samewise.ops.cpu.vectors import (
    LANES,
    bitcast,
    convert,
    lane_bits,
    lane_numbers,
    load,
    lowest_bit,
    max_lanes,
    maximum,
    minimum,
    select,
    splat,
    store,
    sum_lanes,
)

_MAX_VOCABULARY = SCRATCH_BYTES // 16 - 2 * LANES  # four lists of four-byte entries


class _Sample(NamedTuple):
    items: RowItems
    logits: Rows
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    noise_keys: Longs
    positions: Ints
    forced: Ints
    top_counts: Ints
    adjustment_starts: Ints
    adjustments: Ints
    mask_rows: Ints
    masks: Ints
    mask_stride: int
    tokens: Ints
    logprobs: Floats
    top_tokens: Ints
    top_logprobs: Floats


def sample(launcher: Launcher, logits: Tensor, picks: SamplingBatch) -> Sampled:
    rows, vocabulary = logits.shape
    if vocabulary > _MAX_VOCABULARY:
        raise ConfigError(
            f"the cpu back end takes at most {_MAX_VOCABULARY} tokens, not {vocabulary}"
        )
    out = Sampled(
        launcher.empty(rows, dtype=torch.int32),
        launcher.empty(rows),
        launcher.empty(rows, MAX_TOP_LOGPROBS, dtype=torch.int32),
        launcher.empty(rows, MAX_TOP_LOGPROBS),
    )
    arguments = _Sample(
        RowItems(launcher.live(logits), 1), logits,
        picks.temperature, picks.top_k, picks.top_p, picks.min_p, picks.noise_keys,
        picks.positions, picks.forced, picks.top_logprobs,
        picks.adjustment_starts, picks.adjustments,
        picks.mask_rows, picks.masks, picks.masks.stride(0), *out,
    )  # fmt: skip
    launcher.launch(_sample, arguments)
    return out


@helper
def _largest(x: Floats, count: int) -> float:
    peaks = splat(-math.inf)
    for at in range(0, count, LANES):
        peaks = maximum(peaks, load(x + at, count - at, -math.inf))
    return max_lanes(peaks)


@helper
def _first_equal(x: Floats, count: int, value: float) -> int:
    for at in range(0, count, LANES):
        bits = lane_bits(load(x + at, count - at, -math.inf) == value)
        if bits:
            return at + lowest_bit(bits)
    return 0


@helper
def _list_best(x: Floats, count: int, wanted: int, tokens: Ints, values: Floats) -> None:
    held = 0
    for at in range(0, count, LANES):
        if held == wanted and not lane_bits(load(x + at, count - at, -math.inf) > values[held - 1]):
            continue
        for token in range(at, min(at + LANES, count)):
            if held < wanted or x[token] > values[held - 1]:
                held = min(held + 1, wanted)
                place = held - 1
                while place > 0 and x[token] > values[place - 1]:
                    tokens[place], values[place] = tokens[place - 1], values[place - 1]
                    place -= 1
                tokens[place], values[place] = token, x[token]


@helper
def _constrain(a: _Sample, index: int, scores: Floats) -> None:
    """Copy the logits to `scores`, through the grammar's mask and the adjustments."""
    logits, count = row(a.logits, index), a.logits.width
    for at in range(0, count, LANES):
        part = load(logits + at, count - at)
        if a.mask_rows[index] >= 0:
            word = a.masks[a.mask_rows[index] * a.mask_stride + at // 32] >> at % 32
            part = select((splat(word, int32) >> lane_numbers()) & 1 == 1, part, -math.inf)
        store(scores + at, part)
    for record in range(a.adjustment_starts[index], a.adjustment_starts[index + 1]):
        token, numbers = a.adjustments[3 * record], bitcast(a.adjustments + 3 * record, float32)
        old, penalty, shift = scores[token], numbers[1], numbers[2]
        if old > -math.inf:
            scores[token] = (old / penalty if old > 0 else old * penalty) + shift


@helper
def _uniforms(key: int, position: int, tokens: Staged) -> Staged:
    z = (convert(tokens, uint64) | position << 32) * 0x9E3779B97F4A7C15 + key
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return minimum((convert(convert(z >> 33, int32), float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


@helper
def _draw(a: _Sample, index: int, depths: Floats, count: int, tokens: Ints, limit: float) -> int:
    """The token with the most Gumbel noise minus depth. `tokens` counts only after top-k."""
    winner, record = 0, float32(-math.inf)
    for at in range(0, count, LANES):
        part = load(depths + at)
        # Noise never exceeds 23, nor minus the log of its uniform: few tokens need the logarithms.
        allowed = (part <= limit) & (part < 23 - record)
        if not lane_bits(allowed):
            continue
        ids = lane_numbers() + at if count == a.logits.width else load(tokens + at)
        uniforms = _uniforms(a.noise_keys[index], int64(a.positions[index]), ids)
        bits = lane_bits(allowed & (uniforms < exp(0.01 - record - part)))
        while bits:
            lane, bits = lowest_bit(bits), bits & (bits - 1)
            score = -math.log(-math.log1p(-uniforms[lane])) - part[lane]
            if score > record:
                winner, record = ids[lane], score
    return winner


@helper
def _choose(a: _Sample, index: int, scores: Floats, best: float, scratch: Bytes) -> int:
    count = a.logits.width
    room = (count // LANES + 2) * LANES
    depths = bitcast(scratch, float32)  # `scores` may be here too
    spare = depths + room
    tokens, spare_places = bitcast(spare + room, int32), bitcast(spare + 2 * room, int32)
    for at in range(0, count, LANES):
        store(depths + at, (best - load(scores + at, count - at, -math.inf)) / a.temperature[index])
    limit = -math.log(a.min_p[index])
    if 0 < a.top_k[index] < count:
        last = depth_reaching(depths, count, float(a.top_k[index]), False, spare, spare_places)
        count = keep_between(depths, count, float32(0), last, depths, tokens)
    if a.top_p[index] < 1:
        target = float(a.top_p[index]) * mass(depths, count)
        limit = min(limit, depth_reaching(depths, count, target, True, spare, spare_places))
    return _draw(a, index, depths, count, tokens, limit)


@row_kernel
def _sample(a: _Sample, index: int, scratch: Bytes) -> None:
    logits, count = row(a.logits, index), a.logits.width
    peak, totals = _largest(logits, count), splat(0)
    for at in range(0, count, LANES):
        totals += exp2((load(logits + at, count - at, -math.inf) - peak) * LOG2_E)
    log_total = math.log(sum_lanes(totals))

    token = int64(a.forced[index])
    if token < 0:
        scores, best = logits, peak
        if a.mask_rows[index] >= 0 or a.adjustment_starts[index] < a.adjustment_starts[index + 1]:
            scores = bitcast(scratch, float32)
            _constrain(a, index, scores)
            best = _largest(scores, count)
        if not math.isfinite(best + log_total):
            token, log_total = 0, float32(math.nan)
        elif a.temperature[index] == 0:
            token = _first_equal(scores, count, best)
        else:
            token = _choose(a, index, scores, best, scratch)
    a.tokens[index], a.logprobs[index] = token, logits[token] - peak - log_total

    wanted = min(a.top_counts[index], count)
    if wanted:
        values = a.top_logprobs + index * MAX_TOP_LOGPROBS
        _list_best(logits, count, wanted, a.top_tokens + index * MAX_TOP_LOGPROBS, values)
        for place in range(wanted):
            values[place] = values[place] - peak - log_total
