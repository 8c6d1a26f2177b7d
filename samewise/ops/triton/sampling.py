"""Sampling as `reference.sampling` defines it, without a sort.

The whole GPU first summarizes each group of 128 tokens: its largest logit, its share of the softmax
and its winner. One program for each row then reads the summaries alone, unless top-k, top-p or
min-p has it look at the scores again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.contracts.plan import MAX_TOP_LOGPROBS
from samewise.ops.batch import Sampled, SamplingBatch
from samewise.ops.triton.launch import begin, launch

_GROUP = tl.constexpr(128)
_GROUPS_TOGETHER = tl.constexpr(8)
_SWEEP = tl.constexpr(8192)  # scores that one program reads at once
_RANKED_IN_TURN = tl.constexpr(256)  # a larger top-k finds its threshold by bisection
_MAX_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
_NONE = tl.constexpr(-float("inf"))
_NO_TOKEN = tl.constexpr(2**30)


def sample(logits: Tensor, picks: SamplingBatch) -> Sampled:
    rows, vocab_size = logits.shape
    chunks = triton.cdiv(vocab_size, _GROUP.value * _GROUPS_TOGETHER.value)
    groups = chunks * _GROUPS_TOGETHER.value
    scores, noise = logits.new_empty(2, rows, groups * _GROUP.value)
    summaries = logits.new_empty(rows, 5, groups)
    out = Sampled(
        logits.new_empty(rows, dtype=torch.int32),
        logits.new_empty(rows),
        logits.new_empty(rows, MAX_TOP_LOGPROBS, dtype=torch.int32),
        logits.new_empty(rows, MAX_TOP_LOGPROBS),
    )
    shared = (
        logits, scores, noise, summaries, logits.stride(0),
        picks.forced, picks.temperature, picks.top_k, picks.top_p, picks.min_p,
    )  # fmt: skip
    launch(
        _summarize, (chunks, rows), *shared, picks.noise_keys, picks.positions,
        picks.adjustment_starts, picks.adjustments, picks.mask_rows, picks.masks,
        picks.masks.stride(0), vocab_size, groups,
    )  # fmt: skip
    launch(
        _choose, (rows,), *shared, picks.top_logprobs, *out,
        vocab_size, groups, triton.next_power_of_2(groups), num_warps=16, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit
def _summarize(
    logits, scores, noise, summaries, stride, forced, temperatures, top_ks, top_ps, min_ps,
    noise_keys, positions, adjustment_starts, adjustments, mask_rows, masks, mask_stride,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """For each group: the largest logit, the mass below it, the best score, and the winner."""
    begin()
    row = tl.program_id(1).to(tl.int64)
    groups = tl.program_id(0) * _GROUPS_TOGETHER + tl.arange(0, _GROUPS_TOGETHER)[:, None]
    tokens = groups * _GROUP + tl.arange(0, _GROUP)[None, :]
    logits += row * stride
    scores += row * GROUPS * _GROUP
    summaries += row * 5 * GROUPS + groups
    values = tl.load(logits + tokens, tokens < VOCAB, _NONE)
    peak = tl.max(values, 1, keep_dims=True)
    tl.store(summaries, peak)
    tl.store(summaries + GROUPS, tl.sum(tl.exp(_below(values, peak)), 1, keep_dims=True))
    if tl.load(forced + row) >= 0:
        return

    first, end = tl.load(adjustment_starts + row), tl.load(adjustment_starts + row + 1)
    if first < end:
        tl.store(scores + tokens, values)
        tl.debug_barrier()
        _adjust(logits, scores, adjustments, first, end)
        tl.debug_barrier()
        values = tl.load(scores + tokens)
    mask_row = tl.load(mask_rows + row)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * mask_stride + tokens // 32, tokens < VOCAB, 0)
        values = tl.where((words >> tokens % 32) & 1 != 0, values, _NONE)

    best = tl.max(values, 1, keep_dims=True)
    raced = _below(values, best)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        gumbel = _gumbel_noise(tl.load(noise_keys + row), tl.load(positions + row), tokens)
        raced = raced / temperature + gumbel
        if _truncates(tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row), VOCAB):
            tl.store(scores + tokens, values)
            tl.store(noise + row * GROUPS * _GROUP + tokens, gumbel)
    lead = tl.max(raced, 1, keep_dims=True)
    winner = tl.min(tl.where(raced == lead, tokens, _NO_TOKEN), 1, keep_dims=True)
    tl.store(summaries + 2 * GROUPS, best)
    tl.store(summaries + 3 * GROUPS, lead)
    tl.store(summaries + 4 * GROUPS, winner.to(tl.float32))


@triton.jit
def _choose(
    logits, scores, noise, summaries, stride, forced, temperatures, top_ks, top_ps, min_ps,
    top_counts, out_tokens, out_logprobs, top_tokens, top_logprobs,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    begin()
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * stride
    summaries += row * 5 * GROUPS + groups
    peaks = tl.load(summaries, groups < GROUPS, _NONE)
    peak = tl.max(peaks)
    masses = tl.load(summaries + GROUPS, groups < GROUPS, 0.0)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))

    token = tl.load(forced + row)
    if token < 0:
        bests = tl.load(summaries + 2 * GROUPS, groups < GROUPS, _NONE)
        best, temperature = tl.max(bests), tl.load(temperatures + row)
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        if (log_mass != log_mass) | (tl.abs(best) == float("inf")):
            token = _NO_TOKEN
        elif (temperature > 0) & _truncates(top_k, top_p, min_p, VOCAB):
            at = row * GROUPS * _GROUP
            token = _truncated_winner(
                scores + at, noise + at, bests, best, temperature, top_k, top_p, min_p, VOCAB
            )
        else:
            leads = (bests - best) / tl.where(temperature > 0, temperature, 1.0)
            leads += tl.load(summaries + 3 * GROUPS, groups < GROUPS, 0.0)
            winners = tl.load(summaries + 4 * GROUPS, groups < GROUPS, 0.0).to(tl.int32)
            token = _first_best(leads, winners)[1]
    logit = tl.load(logits + token, token < VOCAB, float("nan"))
    tl.store(out_tokens + row, tl.where(token < VOCAB, token, 0))
    tl.store(out_logprobs + row, (logit - peak) - log_mass)

    ranked, value = -1, float("inf")
    for place in range(tl.minimum(tl.load(top_counts + row), VOCAB)):
        peaks, value, ranked = _next_best(logits, peaks, value, ranked, VOCAB)
        tl.store(top_tokens + row * _MAX_TOP + place, tl.where(ranked < VOCAB, ranked, 0))
        tl.store(top_logprobs + row * _MAX_TOP + place, (value - peak) - log_mass)


@triton.jit
def _below(values, peak):
    return values - tl.where(peak == _NONE, 0.0, peak)


@triton.jit
def _truncates(top_k, top_p, min_p, VOCAB: tl.constexpr):
    return ((top_k > 0) & (top_k < VOCAB)) | (top_p < 1) | (min_p > 0)


@triton.jit
def _first_best(values, ids):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, _NO_TOKEN))


@triton.jit
def _adjust(logits, scores, adjustments, first, end):
    """Apply the records whose tokens belong to this program."""
    for start in range(first, end, 512):
        index = start + tl.arange(0, 512)
        tokens = tl.load(adjustments + 3 * index, index < end, 0)
        own = (index < end) & (tokens // (_GROUP * _GROUPS_TOGETHER) == tl.program_id(0))
        penalty = tl.load(adjustments + 3 * index + 1, own, 1).to(tl.float32, bitcast=True)
        shift = tl.load(adjustments + 3 * index + 2, own, 0).to(tl.float32, bitcast=True)
        old = tl.load(logits + tokens, own, 0.0)
        new = tl.where(old > 0, tl.div_rn(old, penalty), old * penalty) + shift
        tl.store(scores + tokens, new, own)


@triton.jit
def _gumbel_noise(key, position, tokens):
    z = key.to(tl.uint64) + ((position.to(tl.uint64) << 32) | tokens) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = tl.minimum(((z >> 33).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    rest = 1 - uniform  # the ratio below cancels its rounding, as log1p would
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1))))


@triton.jit
def _next_best(values, peaks, last_value, last_token, VOCAB: tl.constexpr):
    """The token that ranks after the last. `peaks` holds each group's best that is still left."""
    groups = tl.arange(0, peaks.shape[0])
    value, group = _first_best(peaks, groups)
    # Once only -inf is left, a group's peak no longer tells whether it has any.
    group = tl.where((value == _NONE) | (group == _NO_TOKEN), 0, group)
    tokens = group * _GROUP + tl.arange(0, _GROUP)
    held = tl.load(values + tokens, tokens < VOCAB, _NONE)
    unranked = tokens > tl.where(value < last_value, -1, last_token)
    token = tl.min(tl.where((held == value) & unranked, tokens, _NO_TOKEN))
    left = (held < value) | ((held == value) & (tokens > token))
    return tl.where(groups == group, tl.max(tl.where(left, held, _NONE)), peaks), value, token


@triton.jit
def _kth_best(scores, bests, k, VOCAB: tl.constexpr):
    token, value = -1, float("inf")
    if k <= _RANKED_IN_TURN:
        for _ in range(k):
            bests, value, token = _next_best(scores, bests, value, token, VOCAB)
    else:
        rank = tl.full([], -(2**31), tl.int32)
        for bit in range(31, -1, -1):
            trial = rank ^ (tl.full([], 1, tl.int32) << bit)
            reaching = tl.zeros([_SWEEP], tl.int32)
            for start in range(0, VOCAB, _SWEEP):
                tokens = start + tl.arange(0, _SWEEP)
                held = tl.load(scores + tokens, tokens < VOCAB, _NONE)
                reaching += (_ordered(held.to(tl.int32, bitcast=True)) >= trial).to(tl.int32)
            rank = tl.where(tl.sum(reaching) >= k, trial, rank)
        value = _ordered(rank).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _ordered(bits):
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _truncated_winner(
    scores, noise, bests, best, temperature, top_k, top_p, min_p, VOCAB: tl.constexpr
):
    """Top-p keeps a token if those above it hold too little mass. If not, one of those wins."""
    bound = tl.full([], _NONE, tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        bound = _kth_best(scores, bests, top_k, VOCAB)
    floor, sharpness = tl.log(min_p), 1 / temperature
    mass, token = _race(scores, noise, bound, True, floor, best, sharpness, VOCAB)
    budget, doubtful = top_p * mass, top_p < 1
    while doubtful & (tl.load(scores + token) < best):
        bound = tl.load(scores + token)
        mass, rival = _race(scores, noise, bound, False, floor, best, sharpness, VOCAB)
        doubtful = mass >= budget
        token = tl.where(doubtful, rival, token)
    return token


@triton.jit
def _race(
    scores, noise, bound, INCLUSIVE: tl.constexpr, floor, best, sharpness, VOCAB: tl.constexpr
):
    """The mass of the scores above `bound`, and the winner of those that min-p keeps."""
    masses = tl.zeros([_SWEEP], tl.float32)
    leads = tl.full([_SWEEP], _NONE, tl.float32)
    winners = tl.zeros([_SWEEP], tl.int32)
    for start in range(0, VOCAB, _SWEEP):
        tokens = start + tl.arange(0, _SWEEP)
        held = tl.load(scores + tokens, tokens < VOCAB, _NONE)
        gumbel = tl.load(noise + tokens, tokens < VOCAB, 0.0)
        scaled = tl.where(held >= bound if INCLUSIVE else held > bound, held - best, _NONE)
        scaled *= sharpness
        masses += tl.exp(scaled)
        ahead = (scaled >= floor) & (scaled + gumbel > leads)
        leads, winners = tl.where(ahead, scaled + gumbel, leads), tl.where(ahead, tokens, winners)
    return tl.sum(masses), _first_best(leads, winners)[1]
