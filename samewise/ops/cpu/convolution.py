"""The short causal convolution. A work item takes a run of channels through a sequence's rows."""

from functools import cache
from typing import NamedTuple

from numba.types import float32
from torch import Tensor

from samewise.contracts.cache import NULL_SLOT
from samewise.ops.batch import StateSpans
from samewise.ops.cpu.arguments import Bytes, Floats, Rows, present, row
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import FUNCTIONS, activate
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.spans import Spans, plan_spans, split_states
from samewise.ops.cpu.vectors import LANES, bitcast, fma, load, prefetch, splat, store
from samewise.ops.specs import Function

_RUN = 512


class _Convolution(NamedTuple):
    spans: Spans
    x: Rows
    weight: Rows
    bias: Floats
    function: int
    out: Rows


def short_conv(
    launcher: Launcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    function: Function,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    out = launcher.empty(*x.shape)
    split = split_states(states, spans, -(-x.shape[1] // _RUN))
    arguments = _Convolution(split, x, weight, bias, FUNCTIONS.index(function), out)
    launcher.launch(_convolution_kernel(len(weight) - 1), arguments)
    return out


@helper
def _copy(source: Floats, target: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at), count - at)


@cache
def _convolution_kernel(tail: int) -> Kernel:
    def convolve(a: _Convolution, item: int, scratch: Bytes) -> None:
        spans, channels = a.spans, a.x.width
        sequence, part = divmod(item, spans.parts)
        start, first = spans.starts[sequence], part * _RUN
        count, slots = min(_RUN, channels - first), spans.states + first

        # A copy, since a save may overwrite the source while later rows still need it.
        old = bitcast(scratch, float32) + tail * _RUN
        source = slots + spans.sources[sequence] * spans.slot_size
        for tap in range(tail):
            _copy(source + tap * channels, old + (tap - tail) * _RUN, count)

        for index in range(spans.counts[sequence]):
            out = row(a.out, start + index) + first
            for at in range(0, count, LANES):
                prefetch(row(a.x, start + index + 2) + (first + at))
                prefetch(row(a.out, start + index + 2) + (first + at))
                y = load(a.bias + (first + at), count - at) if present(a.bias) else splat(0)
                for tap in range(tail + 1):
                    back = index + tap - tail
                    x = old + back * _RUN if back < 0 else row(a.x, start + back) + first
                    factors = load(row(a.weight, tap) + (first + at), count - at)
                    y = fma(load(x + at, count - at), factors, y)
                store(out + at, activate(a.function, y, float32(0)), count - at)

            save = spans.saves[start + index]
            for tap in range(0 if save == NULL_SLOT else tail):
                back = index + tap + 1 - tail
                x = old + back * _RUN if back < 0 else row(a.x, start + back) + first
                _copy(x, slots + (save * spans.slot_size + tap * channels), count)

    return Kernel(plan_spans, convolve)
