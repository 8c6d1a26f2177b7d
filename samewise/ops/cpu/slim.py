"""bfloat16 weights in 12 bits each, with nothing lost: a quarter less to read in every step.

Nearly all of a column's weights lie within 16 binades of its largest. So with a power of two taken
out of each column, four bits of the exponent are the same everywhere, and are not stored. The few
weights that are smaller still are stored as `STAND_IN`, and corrected once the sums are complete.

A panel has `STEP_BYTES` for each pair of channels, the columns' scales, the number of corrections,
and two words for each: channel * PANEL + column, and the pair (weight, minus its stand-in).
"""

from functools import partial

from numba.types import float32, int32, uint8, uint16, uint32

from samewise.ops.cpu.matrix import Format, plain_format
from samewise.ops.cpu.memory import LINE
from samewise.ops.cpu.staging import Staged, loop, primitive, when
from samewise.ops.cpu.tile import (
    BFLOAT16,
    PANEL,
    VECTORS,
    Lookahead,
    Sums,
    add_products,
    decoding_once,
    emit_tile,
)
from samewise.ops.cpu.vectors import (
    LANES,
    bitcast,
    convert,
    dot_bfloat16,
    join,
    lane_numbers,
    load,
    select,
    shuffle,
    splat,
    store,
)

STEP_BYTES = 3 * LINE  # the low bytes of two vectors, those of two more, and all four's high ones
STAND_IN = 2.0**-15  # the weight with no stored bit set, in its column's scale
_STORED, _IMPLIED = 0x87878787, 0x38383838  # the bits of the weights' high bytes
# x86 interleaves bytes within runs of 16. These are the lanes of its low and its high result.
_INTERLEAVED = [
    [side + at for at in range(LINE) if at // 8 % 2 == half for side in (0, LINE)]
    for half in (0, 1)
]


def _rotate(words: Staged, bits: int) -> Staged:
    return words << bits | words >> (32 - bits)


def _expand(codes: Staged) -> list[Staged]:
    """One step's four vectors of bfloat16 pairs."""
    nibbles, vectors = load(bitcast(codes + 2 * LINE, uint32)), []
    for index, high in enumerate((nibbles, _rotate(nibbles, 4))):
        halves = load(codes + index * LINE, lanes=LINE), bitcast(high & _STORED | _IMPLIED, uint8)
        vectors += [bitcast(shuffle(*halves, lanes), uint32) for lanes in _INTERLEAVED]
    return vectors


@primitive
def contract(vectors: Staged, codes: Staged) -> None:
    """The inverse of `_expand`, from and to bytes in memory."""
    order, nibbles = _INTERLEAVED[0] + _INTERLEAVED[1], []
    for index in range(2):
        first, second = (load(vectors + (2 * index + at) * LINE, lanes=LINE) for at in (0, 1))
        low, high = (
            shuffle(first, second, [order.index(side + at) for at in range(LINE)])
            for side in (0, LINE)
        )
        store(codes + index * LINE, low)
        nibbles.append(bitcast(high, uint32) & _STORED)
    store(bitcast(codes + 2 * LINE, uint32), nibbles[0] | _rotate(nibbles[1], 28))


@primitive
def trailer(panel: Staged, depth: Staged) -> tuple[Staged, Staged]:
    """The scales and the corrections."""
    scales = bitcast(panel + (depth + 1) // 2 * STEP_BYTES, float32)
    return scales, bitcast(scales + PANEL, int32)


@primitive
def _multiply(rows, operands, stride, panel, depth, channels, out, ahead, turn):  # type: ignore[no-untyped-def]
    first, end = ((channel + 1) // 2 for channel in channels)
    scales, corrections = trailer(panel, depth)

    def accumulate(sums: Sums, vectors: range) -> None:
        assert len(vectors) == VECTORS, "a CPU with the bfloat16 instruction has registers for all"
        starts = [bitcast(operands + row * stride, uint32) for row in range(len(sums))]
        lookahead = Lookahead(ahead, end - first, STEP_BYTES // LINE)
        for read in decoding_once(turn, first, vectors):
            for step in loop(first, end):
                columns = read(step, partial(_expand, panel + step * STEP_BYTES))
                add_products(sums, [start + step for start in starts], columns, dot_bfloat16)
                lookahead.tick()
        with when(channels[1] == depth):
            for row in sums:
                for total, vector in zip(row, vectors, strict=True):
                    total.value *= load(scales + vector * LANES)
            _correct(sums, starts, corrections)

    emit_tile(rows, out, PANEL, accumulate, resume=first > 0)


def _correct(sums: Sums, starts: list[Staged], corrections: Staged) -> None:
    for entry in loop(1, 2 * corrections[0], 2):
        place, pair = corrections[entry], bitcast(corrections, uint32)[entry + 1]
        lanes = (place & (PANEL - 1)) - lane_numbers()
        columns = [select(lanes == at, pair, 0) for at in range(0, PANEL, LANES)]
        for row, start in zip(sums, starts, strict=True):
            twice = join([splat(bitcast(start, uint16)[place // PANEL], uint16)] * 2)
            for total, column in zip(row, columns, strict=True):
                total.value = dot_bfloat16(total.value, twice, column)


@primitive
def _unpack(panel: Staged, column: Staged, depth: Staged, out: Staged) -> None:
    scales, corrections = trailer(panel, depth)
    for channel in loop(0, depth):
        pair = join(_expand(panel + channel // 2 * STEP_BYTES))[column]
        out[channel] = BFLOAT16.widen(pair >> convert(channel & 1, uint32) * 16, 0) * scales[column]
    for entry in loop(1, 2 * corrections[0], 2):
        place = corrections[entry]
        with when(((place & (PANEL - 1)) == column) & (place // PANEL < depth)):
            out[place // PANEL] = BFLOAT16.widen(corrections[entry + 1], 0)


SLIM = Format(plain_format(BFLOAT16).prepare, _multiply, _unpack, 2)
