"""The short causal convolution.

A span's first rows need its state, and its saves may overwrite that state, so one program does
both. All later rows need only the input, and are shared out by row whatever their sequence.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.batch import StateSpans
from samewise.ops.specs import Function
from samewise.ops.triton.elementwise import apply
from samewise.ops.triton.launch import begin, launch


class ConvolutionTile(NamedTuple):
    """The bits do not depend on it."""

    rows: int = 16
    channels: int = 256
    warps: int = 4


TILE = ConvolutionTile()
SEARCH = tl.constexpr(256)  # saves or spans looked through at once


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    function: Function,
    states: Tensor,
    spans: StateSpans,
) -> Tensor:
    rows, (width, channels) = len(x), weight.shape
    out = x.new_empty(x.shape)
    lanes = min(len(spans.starts), rows)
    blocks = triton.cdiv(rows, TILE.rows) if rows >= width else 0
    launch(
        _convolve, (triton.cdiv(channels, TILE.channels), lanes + blocks),
        x, weight, bias, states, out,
        spans.sequences, spans.starts, spans.counts, spans.sources, spans.saves,
        x.stride(0), states.stride(0), lanes, channels, width, triton.next_power_of_2(width - 1),
        function, TILE.rows, TILE.channels, num_warps=TILE.warps,
    )  # fmt: skip
    return out


@triton.jit
def _write(total, out, bias, rows, c, live, CHANNELS: tl.constexpr, FUNCTION: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + c, c < CHANNELS)
    tl.store(out + rows * CHANNELS + c, apply(total, FUNCTION), live)


@triton.jit
def _later_rows(rows, sequences, starts, counts, TAIL: tl.constexpr):
    """Which rows lie in a span, with at least TAIL of its rows before them."""
    found = tl.zeros(rows.shape, tl.int32)
    for first in range(0, sequences, SEARCH):
        s = first + tl.arange(0, SEARCH)[None, :]
        offsets = rows - tl.load(starts + s, s < sequences, 0)
        within = (offsets >= TAIL) & (offsets < tl.load(counts + s, s < sequences, 0))
        found |= tl.max(within.to(tl.int32), 1, keep_dims=True)
    return found != 0


@triton.jit(do_not_specialize=["lanes"])
def _convolve(
    x, weight, bias, states, out, sequences, starts, counts, sources, saves,
    x_stride, slot_stride, lanes,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAIL_BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr, ROW_BLOCK: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
):  # fmt: skip
    begin()
    TAIL: tl.constexpr = WIDTH - 1
    c = tl.program_id(0) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    lane, live_sequences = tl.program_id(1), tl.load(sequences)
    if lane >= lanes:
        block = (lane - lanes) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
        later = _later_rows(block, live_sequences, starts, counts, TAIL) & (c < CHANNELS)
        sums = tl.zeros([ROW_BLOCK, CHANNEL_BLOCK], tl.float32)
        for tap in tl.static_range(WIDTH):
            taps = tl.load(x + (block + tap - TAIL).to(tl.int64) * x_stride + c, later, 0.0)
            factors = tl.load(weight + tap * CHANNELS + c, c < CHANNELS, 0.0)
            sums = tl.fma(taps.to(tl.float32), factors, sums)
        _write(sums, out, bias, block.to(tl.int64), c, later, CHANNELS, FUNCTION)
        return

    t = tl.arange(0, TAIL_BLOCK)[:, None]
    inside = (t < TAIL) & (c < CHANNELS)
    for sequence in range(lane, live_sequences, lanes):
        start, count = tl.load(starts + sequence).to(tl.int64), tl.load(counts + sequence)
        source = states + tl.load(sources + sequence).to(tl.int64) * slot_stride + c
        old = tl.load(source + t * CHANNELS, inside, 0.0)
        live = inside & (t < count)
        total = tl.zeros([TAIL_BLOCK, CHANNEL_BLOCK], tl.float32)
        for tap in tl.static_range(WIDTH):
            back = t + tap - TAIL  # the row within the span; the state holds those before it
            held = tl.load(source + (t + tap) * CHANNELS, live & (back < 0), 0.0)
            fresh = tl.load(x + (start + back) * x_stride + c, live & (back >= 0), 0.0)
            factors = tl.load(weight + tap * CHANNELS + c, c < CHANNELS, 0.0)
            total = tl.fma(tl.where(back < 0, held, fresh.to(tl.float32)), factors, total)
        _write(total, out, bias, start + t, c, live, CHANNELS, FUNCTION)

        row = 0
        while row < count:
            ahead = row + tl.arange(0, SEARCH)
            saving = tl.load(saves + start + ahead, ahead < count, 0) != 0
            row = tl.min(tl.where(saving, ahead, row + SEARCH - 1))
            slot = tl.load(saves + start + row, row < count, 0).to(tl.int64)
            if slot != 0:
                last = t + row + 1 - TAIL
                new = tl.load(x + (start + last) * x_stride + c, inside & (last >= 0), 0.0)
                shift = tl.broadcast_to(tl.minimum(last + TAIL, TAIL - 1), old.shape)
                tail = tl.where(last < 0, tl.gather(old, shift, 0), new.to(tl.float32))
                tl.debug_barrier()  # every thread has read the source, which this may overwrite
                tl.store(states + slot * slot_stride + t * CHANNELS + c, tail, inside)
            row += 1
