"""Layers with a state, one token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from samewise.contracts.cache import NULL_SLOT
from samewise.ops.batch import StateSpans
from samewise.ops.reference.activations import FUNCTIONS
from samewise.ops.specs import Decay, Function


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    function: Function,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    def advance(tail: Tensor, row: int) -> tuple[Tensor, Tensor]:
        taps = torch.cat([tail, x[row, None].float()])
        return taps[1:], (taps * weight).sum(0)

    out = _scan(advance, x, states, spans)
    return FUNCTIONS[function](out if bias is None else out + bias)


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
    _, heads, key_size, value_size = states.shape
    q, k = (_per_head(part, heads, key_size) for part in (q, k))
    q, k = (part * torch.rsqrt(part.square().sum(2, keepdim=True) + 1e-6) for part in (q, k))
    values = _per_head(v, heads, value_size)
    _, kept = _step_and_decay(dt, decay)
    strength = beta.float().sigmoid()

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * kept[row, :, None, None]
        correction = strength[row, :, None] * (values[row] - _read(state, k[row]))
        state = state + k[row, :, :, None] * correction[:, None]
        return state, _read(state, q[row]) * key_size**-0.5

    return _scan(advance, v, states, spans)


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
    _, heads, state_size, head_size = states.shape
    b, c = (_per_head(part, heads, state_size) for part in (b, c))
    inputs = _per_head(x, heads, head_size)
    step, kept = _step_and_decay(dt, decay)

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        written = b[row, :, :, None] * (step[row, :, None] * inputs[row])[:, None]
        state = state * kept[row, :, None, None] + written
        return state, _read(state, c[row]) + skip[:, None] * inputs[row]

    return _scan(advance, x, states, spans)


def _scan(
    advance: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    like: Tensor,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    out = torch.zeros_like(like, dtype=torch.float32)
    saves = spans.saves.tolist()
    for sequence in range(int(spans.sequences)):
        state, start = states[int(spans.sources[sequence])], int(spans.starts[sequence])
        for row in range(start, start + int(spans.counts[sequence])):
            state, output = advance(state, row)
            out[row] = output.flatten()
            if saves[row] != NULL_SLOT:
                states[saves[row]] = state
    return out


def _per_head(x: Tensor, heads: int, size: int) -> Tensor:
    groups = x.float().unflatten(1, (-1, size))
    return groups.repeat_interleave(heads // groups.shape[1], dim=1)


def _step_and_decay(dt: Tensor, decay: Decay) -> tuple[Tensor, Tensor]:
    step = functional.softplus(dt.float() + decay.bias).clamp(*decay.limits)
    return step, torch.exp(decay.rate * step)


def _read(state: Tensor, key: Tensor) -> Tensor:
    return (state * key[:, :, None]).sum(1)
