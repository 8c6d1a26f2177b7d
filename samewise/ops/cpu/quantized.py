"""Low-precision weights as formats of the product's driver. They are unpacked in registers only.

A panel is a run of blocks: the columns' scales, then their codes, a few channels of every column
for each step. With four bits, the panel's second half of columns takes the bytes' high nibbles.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from numba.types import float32, int8, int32, uint8, uint16, uint32
from torch import Tensor
from torch.nn import functional

from samewise.contracts.schemes import SCALE_BYTES, Scheme
from samewise.ops.cpu import rounding
from samewise.ops.cpu.arguments import Bytes, Floats
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.dots import HAS_VNNI, dot_bytes, look_up_words
from samewise.ops.cpu.functions import from_e4m3
from samewise.ops.cpu.matrix import Format, by_panel, plain_format
from samewise.ops.cpu.memory import Arena, round_up
from samewise.ops.cpu.staging import Staged, Variable, loop, primitive
from samewise.ops.cpu.tile import (
    BFLOAT16,
    FLOAT32,
    PANEL,
    Element,
    Lookahead,
    Sums,
    add_products,
    emit_tile,
)
from samewise.ops.cpu.vectors import (
    LANES,
    bitcast,
    convert,
    dot_bfloat16,
    fma,
    from_bfloat16,
    from_float16,
    load,
    minimum,
    select,
    splat,
)
from samewise.ops.encoding import NIBBLE_VALUES, split_nibbles
from samewise.ops.weights import Weight

_PIECE = 1 << 22  # codes rearranged at a time while packing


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
        """What is added to an integer weight when it is stored."""
        return {"int4": 8, "int8": 128 * HAS_VNNI}.get(self.codes, 0)

    def gain(self, vector: int) -> int:
        """VNNI takes high nibbles where they lie, which saves a shift but counts them 16 times."""
        return 16 if HAS_VNNI and self.bits == 4 and not self.inputs and vector >= 2 else 1

    def locate(self, panel: Staged, block: Staged) -> tuple[Staged, Staged]:
        """A block's scales and codes."""
        header = PANEL * self.scale_bytes
        scales = panel + block * (header + self.block // self.step * self.step_bytes)
        return scales, scales + header


def pack_quantized(
    weight: Weight, gated: bool, dtype: torch.dtype, arena: Arena
) -> tuple[Format, Tensor, int]:
    """As `pack_plain`."""
    scheme, scales, depth = weight.scheme, weight.scales, weight.channels
    assert scheme is not None and scales is not None
    layout = _layout(scheme, dtype)
    blocks, padded = scheme.blocks(depth), round_up(depth, layout.step)
    size = PANEL * (blocks * layout.scale_bytes + padded * layout.bits // 8)
    values, scales = (
        x.reshape(-1, *x.shape[-2:]).view(torch.uint8) for x in (weight.values, scales)
    )
    count = -(-values.shape[1] // PANEL)
    panels = arena.take(len(values) * count * size).view(len(values), count, size)
    for index, target in enumerate(panels):
        parts = target, by_panel(values[index], gated)[0], by_panel(scales[index], gated)[0]
        pieces = (part.split(max(1, _PIECE // size)) for part in parts)
        for piece, its_values, its_scales in zip(*pieces, strict=True):
            piece.copy_(_arrange(layout, its_values, its_scales)[:, :size])
    if layout.inputs:
        operand_bytes = round_up(depth, LANES) * layout.inputs.operand.bitwidth // 8
    else:
        operand_bytes = rounding.integer_row_bytes(depth, blocks)
    return _format(scheme, dtype), panels, operand_bytes


def _layout(scheme: Scheme, dtype: torch.dtype) -> Layout:
    floats = BFLOAT16 if dtype == torch.bfloat16 else FLOAT32
    return Layout(
        *(scheme.weight_format, scheme.bits, scheme.weight_block),
        scheme.channel_multiple < scheme.weight_block,
        SCALE_BYTES[scheme.scale_format],
        None if scheme.activation_format == "int8" else floats,
    )


def _arrange(layout: Layout, codes: Tensor, scales: Tensor) -> Tensor:
    """From the bytes of `[panels, PANEL, ...]` to `[panels, bytes]`, with a whole last block."""
    if layout.bits == 4:
        low, high = split_nibbles(codes).chunk(2, dim=1)
        codes = low | high << 4
    else:
        codes = codes + layout.offset
    codes = functional.pad(codes, (0, -codes.shape[2] % (layout.block or layout.step)))
    words = codes.view(torch.int16 if layout.step == 2 else torch.int32).transpose(1, 2)
    scales = scales.unflatten(2, (-1, layout.scale_bytes)).transpose(1, 2).flatten(2)
    codes = words.contiguous().view(torch.uint8).view(*scales.shape[:2], -1)
    return torch.cat([scales, codes], dim=2).flatten(1)


@cache
def _format(scheme: Scheme, dtype: torch.dtype) -> Format:
    layout, max_rotation = _layout(scheme, dtype), scheme.max_rotation
    if layout.inputs is None:
        prepare = rounding.to_int8(max_rotation, layout.block, layout.offset)
    elif scheme.activation_format == "e4m3":
        prepare = rounding.to_e4m3(scheme.activation_block, layout.inputs)
    else:
        prepare = plain_format(layout.inputs).prepare

    @primitive
    def multiply(rows, operands, stride, panel, depth, channels, out, ahead, ahead_bytes):  # type: ignore[no-untyped-def]
        def accumulate(totals: Sums, vectors: range) -> None:
            starts = [operands + row * stride for row in range(len(totals))]
            steps = (channels[1] - channels[0] + (layout.step - 1)) // layout.step
            lookahead = Lookahead(ahead, ahead_bytes, steps, layout.step_bytes // 64)
            tick = lookahead.tick if vectors.start == 0 else lambda: None
            _accumulate(layout, totals, vectors, starts, panel, depth, channels, tick)

        emit_tile(rows, out, PANEL, accumulate, resume=channels[0] > 0)

    @primitive
    def decode(panel: Staged, column: Staged, channel: Staged) -> Staged:
        block = channel // layout.block if layout.block else 0
        scales, codes = layout.locate(panel, block)
        columns, channel = PANEL * layout.bits // 8, channel - block * layout.block
        place = (channel // layout.step * columns + (column & columns - 1)) * layout.step
        byte = convert(codes[place + (channel & layout.step - 1)], uint32) >> column // columns * 4
        scale = _load_scales(layout, scales, column & -LANES)[column & LANES - 1]
        return _to_floats(layout, splat(byte, uint32))[0] * scale

    @helper
    def unpack(panel: Bytes, column: int, depth: int, out: Floats) -> None:
        for channel in range(depth):
            out[channel] = decode(panel, column, channel)
        rounding.rotate(out, depth, max_rotation, out)

    return Format(prepare, multiply, unpack, layout.block)


def _accumulate(
    layout: Layout,
    totals: Sums,
    vectors: range,
    operands: list[Staged],
    panel: Staged,
    depth: Staged,
    channels: tuple[Staged, Staged],
    tick: Callable[[], None],
) -> None:
    tails = [rounding.integer_row_tail(operand, depth) for operand in operands]
    gains = [layout.gain(vector) for vector in vectors]
    first_step, all_steps = ((at + (layout.step - 1)) // layout.step for at in channels)
    block_steps = layout.block // layout.step or all_steps
    for block in loop(first_step // block_steps, (all_steps + (block_steps - 1)) // block_steps):
        scales, codes = layout.locate(panel, block)
        firsts = [splat(0.0) if layout.inputs else splat(at[block], int32) for _, at in tails]
        sums = [[Variable(first * gain) for gain in gains] for first in firsts]
        done = block * block_steps
        steps = minimum(all_steps - done, block_steps) if layout.partial else block_steps
        for step in range(steps) if layout.block == 32 and not layout.inputs else loop(0, steps):
            _step(layout, sums, vectors, operands, done + step, codes + step * layout.step_bytes)
            tick()
        for at, vector in enumerate(vectors):
            scale = _load_scales(layout, scales, vector * LANES) * (1 / gains[at])
            for row_sums, row in zip(sums, totals, strict=True):
                row[at].value = fma(convert(row_sums[at].value, float32), scale, row[at].value)
    if layout.inputs is None:
        for row, (input_scale, _) in zip(totals, tails, strict=True):
            for total in row:
                total.value *= select(channels[1] == depth, input_scale[0], 1.0)


def _step(
    layout: Layout, sums: Sums, vectors: range, operands: list[Staged], step: Staged, codes: Staged
) -> None:
    held = PANEL // LANES * layout.bits // 8  # vectors of columns that have bytes of their own
    pointers = [(codes + v % held * LANES * layout.step, v // held * 4) for v in vectors]
    words = [bitcast(operand, uint32) + step for operand in operands]
    if layout.inputs is None:
        nibbles = layout.bits == 4
        weights = [load(at, lanes=4 * LANES) for at, _ in pointers]
        if nibbles:
            weights = [
                x & 15 << shift if HAS_VNNI else x >> shift & 15
                for x, (_, shift) in zip(weights, pointers, strict=True)
            ]
        add_products(sums, words, weights, lambda *parts: dot_bytes(*parts, nibbles))
    elif layout.inputs.native:
        pairs = [convert(load(at, lanes=2 * LANES), uint16) >> shift for at, shift in pointers]
        add_products(sums, words, [_to_bfloat16(layout, x) for x in pairs], dot_bfloat16)
    else:
        pairs = [load(bitcast(at, uint16)) >> shift for at, shift in pointers]
        for half in range(2):
            inputs = [bitcast(operand, float32) + (step * 2 + half) for operand in operands]
            weights = [_to_floats(layout, x >> 8 * half) for x in pairs]
            add_products(sums, inputs, weights, lambda total, a, b: fma(a, b, total))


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
    codes = convert(codes, uint8) & (1 << layout.bits) - 1
    return convert(bitcast(codes - layout.offset, int8), float32)


def _to_bfloat16(layout: Layout, codes: Staged) -> Staged:
    """As `_to_floats`, for twice as many lanes of uint16."""
    if layout.bits == 4:
        return look_up_words(_bfloat16_bits(NIBBLE_VALUES[layout.codes]), codes)
    size = codes & 0x7F
    subnormal = look_up_words(_bfloat16_bits(tuple(code / 512 for code in range(16))), size)
    return select(size < 8, subnormal, (size << 4) + (120 << 7)) | (codes << 8) & 0x8000


def _bfloat16_bits(values: tuple[float, ...]) -> list[int]:
    return torch.tensor(values, dtype=torch.bfloat16).view(torch.uint16).tolist()
