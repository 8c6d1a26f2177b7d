"""Packs low-precision weights, and describes them as formats of the product's driver."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from samewise.contracts.schemes import SCALE_BYTES, Scheme
from samewise.ops.cpu import rounding
from samewise.ops.cpu.arguments import Bytes, Floats
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.matrix import Format, by_panel, plain_format
from samewise.ops.cpu.memory import LINE, Arena, round_up
from samewise.ops.cpu.quantized_tile import Layout, Tile
from samewise.ops.cpu.staging import Staged, primitive
from samewise.ops.cpu.tile import (
    BFLOAT16,
    FLOAT32,
    PANEL,
    Lookahead,
    Sums,
    decoding_once,
    emit_tile,
)
from samewise.ops.cpu.vectors import LANES
from samewise.ops.encoding import split_nibbles
from samewise.ops.weights import Weight

_PIECE = 1 << 20  # bytes rearranged at a time


def pack_quantized(
    weight: Weight, gated: bool, dtype: torch.dtype, arena: Arena
) -> tuple[Format, Tensor, int]:
    """As `pack_plain`, in the layout that `quantized_tile` describes."""
    scheme, depth = weight.scheme, weight.channels
    assert scheme is not None and weight.scales is not None
    layout = _layout(scheme, dtype)
    code_bytes = round_up(depth, layout.step) * layout.bits // 8
    size = layout.opening_bytes + PANEL * (scheme.blocks(depth) * layout.scale_bytes + code_bytes)
    values, scales = (
        x.reshape(-1, *x.shape[-2:]) for x in (weight.values.view(torch.uint8), weight.scales)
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
        operand_bytes = rounding.int8_row_bytes(depth)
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
    """From `[panels, PANEL, ...]` to `[panels, bytes]`, with a whole last block."""
    codes = split_nibbles(codes) if layout.bits == 4 else codes
    opening = [_surplus(layout, codes, scales).view(torch.uint8)] if layout.offset else []
    if layout.bits == 4:
        codes = codes[:, : PANEL // 2] | codes[:, PANEL // 2 :] << 4
    codes = functional.pad(codes, (0, -codes.shape[2] % (layout.block or layout.step)))
    words = codes.view(torch.int16 if layout.step == 2 else torch.int32)
    blocks = [
        x.transpose(1, 2).flatten().view(torch.uint8).view(len(x), scales.shape[2], -1)
        for x in (scales, words)
    ]
    return torch.cat([*opening, torch.cat(blocks, dim=2).flatten(1)], dim=1)


def _surplus(layout: Layout, codes: Tensor, scales: Tensor) -> Tensor:
    """What the inputs' offset adds to each column's product."""
    values = codes.view(torch.int8) - (8 if layout.bits == 4 else 0)
    sums = values.unflatten(2, (scales.shape[2], -1)).float().sum(3)
    return (sums.double() * scales).sum(2).float() * layout.offset


@cache
def _format(scheme: Scheme, dtype: torch.dtype) -> Format:
    layout, max_rotation = _layout(scheme, dtype), scheme.max_rotation
    if layout.inputs is None:
        prepare = rounding.to_int8(max_rotation, layout.offset)
    elif scheme.activation_format == "e4m3":
        prepare = rounding.to_e4m3(scheme.activation_block, layout.inputs)
    else:
        prepare = plain_format(layout.inputs).prepare

    @primitive
    def multiply(rows, operands, stride, panel, depth, channels, out, ahead, turn):  # type: ignore[no-untyped-def]
        first, end = ((channel + (layout.step - 1)) // layout.step for channel in channels)

        def accumulate(totals: Sums, vectors: range) -> None:
            inputs = [operands + row * stride for row in range(len(totals))]
            lookahead = Lookahead(ahead, end - first, layout.step_bytes // LINE)
            shared = decoding_once(turn, first, vectors)
            for read in shared if layout.shares_decoding else [lambda _, decode: decode()]:
                tile = Tile(layout, panel, depth, vectors, inputs, lookahead.tick, read)
                tile.accumulate(totals, first, end, channels[1] == depth)

        emit_tile(rows, out, PANEL, accumulate, channels[0] > 0, layout.height, layout.budget)

    @primitive
    def decode(panel: Staged, column: Staged, channel: Staged) -> Staged:
        return layout.decode(panel, column, channel)

    @helper
    def unpack(panel: Bytes, column: int, depth: int, out: Floats) -> None:
        for channel in range(depth):
            out[channel] = decode(panel, column, channel)
        rounding.rotate(out, depth, max_rotation, out)

    return Format(prepare, multiply, unpack, layout.block or layout.step, layout.height)
