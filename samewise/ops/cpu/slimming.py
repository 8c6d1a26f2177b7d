"""Packs unquantized weights: in the format of `slim` where that pays, and plainly otherwise."""

from typing import NamedTuple

import torch
from numba.types import float32, uint8, uint32
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Ints
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.matrix import Format, pack_plain
from samewise.ops.cpu.memory import LINE, Arena, round_up
from samewise.ops.cpu.slim import SLIM, STAND_IN, STEP_BYTES, contract, trailer
from samewise.ops.cpu.tile import PANEL
from samewise.ops.cpu.vectors import (
    HAS_BF16_DOT,
    LANES,
    absolute,
    bitcast,
    lane_bits,
    load,
    lowest_bit,
    maximum,
    select,
    splat,
    store,
)
from samewise.ops.weights import Weight

_EXPONENT = 0x7F800000
_CHANNELS_A_CORRECTION = 32  # at least, on average: one takes as long as a few channels do
_MAX_DEPTH = 1 << 18  # a panel is rewritten through a thread's scratch


class _Panels(NamedTuple):
    data: Bytes
    panels: int
    depth: int  # even
    corrections: Ints  # [panels]
    size: int  # of a slim panel


def pack_unquantized(
    weight: Weight, gated: bool, dtype: torch.dtype, arena: Arena, launcher: Launcher
) -> tuple[Format, Tensor, int]:
    """As `pack_plain`."""
    format, panels, operand_bytes = pack_plain(weight, gated, dtype, arena)
    count, depth = panels[..., 0].numel(), round_up(weight.channels, 2)
    # Without the instruction, widening the weights already takes as long as reading them.
    if dtype == torch.bfloat16 and HAS_BF16_DOT and depth <= _MAX_DEPTH:
        corrections = torch.empty(count, dtype=torch.int32)
        launcher.launch(_COUNT, _Panels(panels, count, depth, corrections, 0))
        most = int(corrections.max())
        size = round_up(depth // 2 * STEP_BYTES + 4 * (PANEL + 1 + 2 * most), LINE)
        rare = corrections.sum() <= count * depth // _CHANNELS_A_CORRECTION
        if rare and most < depth and size < panels.shape[2]:  # `_encode` stops counting at `depth`
            launcher.launch(_REWRITE, _Panels(panels, count, depth, corrections, size))
            format, panels = SLIM, arena.shrink(count * size).view(len(panels), -1, size)
    return format, panels, operand_bytes


@helper
def _encode(a: _Panels, index: int, out: Bytes) -> int:
    """Write a panel to `out`, and count its corrections, up to `depth` of them."""
    words = bitcast(a.data + index * a.depth * 2 * PANEL, uint32)
    scales, corrections = trailer(out, a.depth)
    staged = bitcast(corrections + (2 * a.depth + LANES), uint32)  # past the longest list
    for at in range(0, PANEL, LANES):
        store(scales + at, splat(0))
    for step in range(a.depth // 2):
        for at in range(0, PANEL, LANES):
            pairs = load(words + (step * PANEL + at))
            binades = bitcast(maximum(pairs & _EXPONENT, pairs << 16 & _EXPONENT), float32)
            store(scales + at, maximum(load(scales + at), binades))
    found = 0
    for step in range(a.depth // 2):
        for at in range(0, PANEL, LANES):
            pairs, scale = load(words + (step * PANEL + at)), load(scales + at)
            scaled_pairs = splat(0, uint32)
            for half in range(2):
                bits = pairs >> 16 * half & 0xFFFF
                scaled = bitcast(bits << 16, float32) / scale
                fits = (absolute(scaled) >= STAND_IN) & (absolute(scaled) < 2)
                scaled_pairs |= select(fits, bitcast(scaled, uint32) >> 16, 0) << 16 * half
                misfits = ~lane_bits(fits | (scale == 0) & (bits == 0)) & 0xFFFF
                while misfits and found < a.depth:
                    lane, misfits = lowest_bit(misfits), misfits & (misfits - 1)
                    undoing = bitcast(scale * -STAND_IN, uint32) & 0xFFFF0000
                    corrections[2 * found + 1] = (2 * step + half) * PANEL + at + lane
                    corrections[2 * found + 2] = (undoing | bits)[lane]
                    found += 1
            store(staged + at, scaled_pairs)
        contract(bitcast(staged, uint8), out + step * STEP_BYTES)
    corrections[0] = found
    return found


def _each_panel(a: _Panels, threads: int) -> int:
    return a.panels


def _count(a: _Panels, item: int, scratch: Bytes) -> None:
    a.corrections[item] = _encode(a, item, scratch)


def _all_in_order(a: _Panels, threads: int) -> int:
    return 1


def _rewrite(a: _Panels, item: int, scratch: Bytes) -> None:
    """In place: a slim panel lands on plain ones that have been read."""
    for index in range(a.panels):
        _encode(a, index, scratch)
        for at in range(0, a.size, LANES):
            store(a.data + (index * a.size + at), load(scratch + at))


_COUNT, _REWRITE = Kernel(_each_panel, _count), Kernel(_all_in_order, _rewrite)
