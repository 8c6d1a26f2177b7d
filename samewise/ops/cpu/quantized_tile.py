"""Low-precision weights in the register tile. They are unpacked in registers only.

A panel is a run of blocks: the columns' scales, then their codes, a few channels of every column
for each step. With four bits, the panel's second half of columns takes the bytes' high nibbles.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

from numba.types import float32, int8, int32, uint8, uint16, uint32

from samewise.ops.cpu.dots import dot_bytes, e4m3_pairs, input_offset, nibble_pairs
from samewise.ops.cpu.functions import from_e4m3
from samewise.ops.cpu.rounding import input_scale
from samewise.ops.cpu.staging import Staged, Variable, loop, when
from samewise.ops.cpu.tile import HEIGHT, PANEL, Element, Reader, Sums, add_products
from samewise.ops.cpu.vectors import (
    LANES,
    SUM_VECTORS,
    bitcast,
    convert,
    dot_bfloat16,
    fma,
    from_bfloat16,
    from_float16,
    load,
    minimum,
    splat,
)
from samewise.ops.encoding import NIBBLE_VALUES


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    codes: str
    bits: int
    block: int
    partial: bool  # the last block may be short
    scale_bytes: int
    inputs: Element | None  # None: int8

    @property
    def step(self) -> int:
        """The channels that one instruction multiplies in each lane."""
        return 2 if self.inputs else 4

    @property
    def step_bytes(self) -> int:
        return PANEL * self.step * self.bits // 8

    @property
    def offset(self) -> int:
        """What is added to the inputs. The panel then opens with each column's float32 surplus."""
        return 0 if self.inputs else input_offset(self.bits == 4)

    @property
    def opening_bytes(self) -> int:
        return 4 * PANEL if self.offset else 0

    @property
    def budget(self) -> int:
        """The tile's sums. With blocks, each has a scaled total too, in a register or spilled."""
        return SUM_VECTORS // 2 if self.block and not self.shares_decoding else SUM_VECTORS

    @property
    def height(self) -> int:
        """Integers unpack so cheaply that lower tiles beat narrower ones."""
        return HEIGHT // 2 if self.block and not self.inputs else HEIGHT

    @property
    def shares_decoding(self) -> bool:
        """Codes take long to become bfloat16, so one tile does that for the others."""
        return self.inputs is not None and self.inputs.native

    def locate(self, panel: Staged, block: Staged) -> tuple[Staged, Staged]:
        """A block's scales and codes."""
        header = PANEL * self.scale_bytes
        size = header + self.block // self.step * self.step_bytes
        scales = panel + (self.opening_bytes + block * size)
        return scales, scales + header

    def decode(self, panel: Staged, column: Staged, channel: Staged) -> Staged:
        """One weight."""
        block = channel // self.block if self.block else 0
        scales, codes = self.locate(panel, block)
        columns, channel = PANEL * self.bits // 8, channel - block * self.block
        place = (channel // self.step * columns + (column & columns - 1)) * self.step
        byte = convert(codes[place + (channel & self.step - 1)], uint32) >> column // columns * 4
        scale = _load_scales(self, scales, column & -LANES)[column & LANES - 1]
        return _to_floats(self, splat(byte, uint32))[0] * scale


class Tile(NamedTuple):
    """Emits the products of some rows with some of a panel's vectors of columns."""

    layout: Layout
    panel: Staged
    depth: Staged
    vectors: range
    operands: list[Staged]
    tick: Callable[[], None]
    read: Reader

    def accumulate(self, totals: Sums, first: Staged, end: Staged, is_last: Staged) -> None:
        """Add steps `first` to `end`."""
        if self.layout.block:
            self._sum_blocks(totals, first, end)
        else:
            self._sum_row(totals, first, end, is_last)
        if self.layout.inputs is None:
            with when(is_last):
                for row, operand in zip(totals, self.operands, strict=True):
                    for total, vector in zip(row, self.vectors, strict=True):
                        if self.layout.offset:
                            total.value -= load(bitcast(self.panel, float32) + vector * LANES)
                        total.value *= input_scale(operand, self.depth)[0]

    def _sum_row(self, totals: Sums, first: Staged, end: Staged, is_last: Staged) -> None:
        """Under one scale. Until the last step, `totals` hold the bits of the unscaled sums."""
        dtype = float32 if self.layout.inputs else int32
        sums = [[Variable(bitcast(total.value, dtype)) for total in row] for row in totals]
        scales, codes = self.layout.locate(self.panel, 0)
        for step in loop(first, end):
            self._step(sums, step, codes + step * self.layout.step_bytes)
        for total, part in zip(chain(*totals), chain(*sums), strict=True):
            total.value = bitcast(part.value, float32)
        with when(is_last):
            self._scale(totals, sums, scales, lambda part, scale, _: part * scale)

    def _sum_blocks(self, totals: Sums, first: Staged, end: Staged) -> None:
        layout = self.layout
        size, zero = layout.block // layout.step, splat(0, float32 if layout.inputs else int32)
        for block in loop(first // size, (end + (size - 1)) // size):
            scales, codes = layout.locate(self.panel, block)
            sums = [[Variable(zero) for _ in row] for row in totals]
            for step in loop(0, minimum(end - block * size, size) if layout.partial else size):
                self._step(sums, block * size + step, codes + step * layout.step_bytes)
            self._scale(totals, sums, scales, fma)

    def _scale(self, totals: Sums, sums: Sums, scales: Staged, combine: Callable) -> None:
        for at, vector in enumerate(self.vectors):
            scale = _load_scales(self.layout, scales, vector * LANES)
            for row, parts in zip(totals, sums, strict=True):
                row[at].value = combine(convert(parts[at].value, float32), scale, row[at].value)

    def _step(self, sums: Sums, step: Staged, codes: Staged) -> None:
        layout, nibbles = self.layout, self.layout.bits == 4
        held = PANEL // LANES * layout.bits // 8  # vectors of columns with bytes of their own
        places = [(codes + v % held * LANES * layout.step, v // held * 4) for v in self.vectors]
        words = [bitcast(operand, uint32) + step for operand in self.operands]
        if layout.inputs is None:
            weights = [_to_bytes(layout, *place) for place in places]
            add_products(sums, words, weights, partial(dot_bytes, nibbles=nibbles))
        elif layout.inputs.native:
            weights = self.read(step, lambda: [_to_bfloat16(layout, *place) for place in places])
            add_products(sums, words, weights, dot_bfloat16)
        else:
            pairs = [load(bitcast(at, uint16)) >> shift for at, shift in places]
            for half in range(2):
                inputs = [bitcast(row, float32) + (step * 2 + half) for row in self.operands]
                weights = [_to_floats(layout, x >> 8 * half) for x in pairs]
                add_products(sums, inputs, weights, lambda total, a, b: fma(a, b, total))
        if self.vectors.start == 0:
            self.tick()


def _load_scales(layout: Layout, scales: Staged, column: Staged) -> Staged:
    if layout.scale_bytes == 1:
        return bitcast(convert(load(scales + column), uint32) << 23, float32)
    if layout.scale_bytes == 2:
        return from_bfloat16(load(bitcast(scales, uint16) + column))
    return load(bitcast(scales, float32) + column)


def _to_floats(layout: Layout, codes: Staged) -> Staged:
    """The values of the codes in each lane's low bits."""
    if layout.codes == "e4m3":
        return from_e4m3(codes)
    if layout.codes == "e2m1":  # in a float16's lowest binades, subnormals included
        codes = convert(codes, uint16)
        return from_float16((codes & 7) << 9 | (codes & 8) << 12) * 2.0**14
    codes = bitcast(convert(codes, uint8), int8)
    return convert((codes & 15) - 8 if layout.bits == 4 else codes, float32)


def _to_bytes(layout: Layout, place: Staged, shift: int) -> Staged:
    """Four signed bytes in each lane."""
    codes = load(bitcast(place, uint32)) >> shift
    return bitcast(codes & 0x0F0F0F0F, int8) - 8 if layout.bits == 4 else codes


def _to_bfloat16(layout: Layout, place: Staged, shift: int) -> Staged:
    if layout.bits == 4:
        return nibble_pairs(place, shift, NIBBLE_VALUES[layout.codes])
    return e4m3_pairs(place)
