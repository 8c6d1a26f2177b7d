"""Turns a row of floats into the input of a low-precision product, as `ops.encoding` defines it."""

from collections.abc import Callable

from numba.types import float32, int8, int32, uint32

from samewise.ops.cpu.arguments import Bytes, Floats
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.memory import LINE, round_up
from samewise.ops.cpu.staging import Staged, primitive
from samewise.ops.cpu.tile import Element, round_operand
from samewise.ops.cpu.vectors import (
    LANES,
    absolute,
    bitcast,
    convert,
    fma,
    lane_numbers,
    load,
    max_lanes,
    maximum,
    select,
    shuffle,
    splat,
    store,
)
from samewise.ops.encoding import SMALLEST_PEAK

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_EXPONENT = 0x7F800000


@primitive
def _rotate_lanes(x: Staged, size: Staged) -> Staged:
    for span in (1, 2, 4, 8):
        partners = shuffle(x, x, [lane ^ span for lane in range(LANES)])
        signs = select((lane_numbers() & span) == 0, 1.0, -1.0)
        x = select(size > span, fma(x, signs, partners), x)
    return x


@helper
def rotate(x: Floats, depth: int, max_rotation: int, out: Floats) -> None:
    """The Hadamard transform of each run of `Scheme.rotation` channels. `out` may be `x`."""
    size = min(depth & -depth, max_rotation)
    if size >= LANES:
        for at in range(0, depth, LANES):
            store(out + at, _rotate_lanes(load(x + at), LANES))
    else:
        for at in range(0, depth, LANES):
            store(out + at, _rotate_lanes(load(x + at, depth - at), size), depth - at)
    span = LANES
    while span < size:
        for index in range(0, depth // 2, LANES):
            low = out + (index + (index & -span))
            a, b = load(low), load(low + span)
            store(low, a + b)
            store(low + span, a - b)
        span *= 2


@helper
def _peak(x: Floats, count: int) -> float:
    """The largest magnitude. Compared as integers, NaN is the largest of all."""
    peaks = bitcast(splat(SMALLEST_PEAK), uint32)
    for at in range(0, count, LANES):
        peaks = maximum(peaks, bitcast(absolute(load(x + at, count - at)), uint32))
    return bitcast(max_lanes(peaks), float32)


def int8_row_bytes(depth: int) -> int:
    return round_up(round_up(depth, LANES) + 4, LINE)


@primitive
def input_scale(operand: Staged, depth: Staged) -> Staged:
    """Where a row's int8 codes are followed by its scale."""
    return bitcast(operand + ((depth + (LANES - 1)) & -LANES), float32)


def to_int8(max_rotation: int, offset: int) -> Callable[..., None]:
    """The codes are stored plus `offset`."""
    rounder = _ROUNDER + offset

    @helper
    def prepare(x: Floats, depth: int, operand: Bytes) -> None:
        if max_rotation > 1:
            spare = bitcast(operand + ((depth + 2 * LINE) & -LINE), float32)  # past this row
            rotate(x, depth, max_rotation, spare)
            x = spare
        peak = _peak(x, depth)
        input_scale(operand, depth)[0], inverse = peak / float32(127), float32(127) / peak
        for at in range(0, depth, LANES):
            rounded = load(x + at, depth - at) * inverse + rounder
            store(operand + at, convert(bitcast(rounded, int32), int8))

    return prepare


def to_e4m3(block: int, element: Element) -> Callable[..., None]:
    """The scales are powers of two, so the rounded values fit the operands with no scale."""
    rounded, operand_type = round_operand(element), element.operand

    @helper
    def prepare(x: Floats, depth: int, operand: Bytes) -> None:
        for first in range(0, depth, block):
            count = min(block, depth - first)
            top = bitcast(splat(_peak(x + first, count)), uint32) + 0x1FFFFF & _EXPONENT
            subnormal = top - (14 << 23)  # the format has 15 binades, and 3 bits within each
            for at in range(first, first + count, LANES):
                values = load(x + at, depth - at)
                binades = maximum(bitcast(values, uint32) & _EXPONENT, subnormal)
                rounder = bitcast(binades, float32) * (_ROUNDER / 8)
                store(bitcast(operand, operand_type) + at, rounded(values + rounder - rounder))

    return prepare
