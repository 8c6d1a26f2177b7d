"""Turns activations into the input of a low-precision product, as `ops.encoding` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.contracts.schemes import Scheme
from samewise.ops import encoding
from samewise.ops.triton.elementwise import decode_e4m3, encode_e4m3
from samewise.ops.triton.launch import begin, launch

_SMALLEST_PEAK = tl.constexpr(encoding.SMALLEST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to the nearest integer


def round_input(
    x: Tensor, heads: int, scheme: Scheme, as_codes: bool
) -> tuple[Tensor, Tensor | None]:
    """The rounded input, as bytes if `as_codes` and else in its own dtype, and any scales left."""
    if scheme.activation_format is None:
        return x, None
    depth, block = x.shape[1] // heads, scheme.activation_block
    grid, width = (len(x), heads), triton.next_power_of_2(max(depth, block))
    warps = min(max(width // 512, 1), 16)
    if scheme.activation_format == "int8":
        out = x.new_empty(x.shape, dtype=torch.int8 if as_codes else x.dtype)
        scales = x.new_empty(grid, dtype=torch.float32)
        arguments = x, out, scales, depth, x.stride(0), width, stages(scheme, depth)
        launch(_to_int8, grid, *arguments, num_warps=warps)
        return out, scales
    out = x.new_empty(x.shape, dtype=torch.uint8 if as_codes else x.dtype)
    blocks = (
        x.new_empty(*grid, triton.cdiv(depth, block), dtype=torch.float32) if as_codes else None
    )
    launch(_to_e4m3, grid, x, out, blocks, depth, x.stride(0), width, block, num_warps=warps)
    return out, blocks


def stages(scheme: Scheme, depth: int) -> int:
    return scheme.rotation(depth).bit_length() - 1


@triton.jit
def rotate(x, STAGES: tl.constexpr):
    """The Hadamard transform of each run of 2 ** STAGES float32 values."""
    WIDTH: tl.constexpr = x.shape[0]
    for stage in tl.static_range(STAGES):
        pairs = x.reshape(WIDTH // (2 << stage), 2, 1 << stage)
        bits = pairs.to(tl.int32, bitcast=True)  # their sum wraps, so it gives the partner exactly
        partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = (partners + tl.where(tl.arange(0, 2)[None, :, None] == 0, pairs, -pairs)).reshape(WIDTH)
    return x


@triton.jit
def _peaks(x, AXIS: tl.constexpr):
    """The largest magnitudes. Compared as integers, NaN is the largest of all."""
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)
    peaks = bits.to(tl.float32, bitcast=True)
    return tl.where(peaks < _SMALLEST_PEAK, _SMALLEST_PEAK, peaks)


@triton.jit
def _read_head(x, K, x_stride, channels):
    """This program's values, and its place among all the rows' heads."""
    begin()
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = tl.load(x + row * x_stride + head * K + channels, channels < K, 0.0)
    return values.to(tl.float32), row * tl.num_programs(1) + head


@triton.jit
def _to_int8(x, out, scales, K, x_stride, WIDTH: tl.constexpr, STAGES: tl.constexpr):
    channels = tl.arange(0, WIDTH)
    values, place = _read_head(x, K, x_stride, channels)
    values = rotate(values, STAGES)
    peak, top = _peaks(values, 0), tl.full([1], 127.0, tl.float32)
    codes = values * tl.div_rn(top, peak) + _ROUNDER - _ROUNDER
    tl.store(out + place * K + channels, codes, channels < K)
    tl.store(scales + place + tl.arange(0, 1), tl.div_rn(peak, top))


@triton.jit
def _to_e4m3(x, out, scales, K, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = tl.arange(0, WIDTH // BLOCK)[:, None]
    channels = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    values, place = _read_head(x, K, x_stride, channels)
    peaks = _peaks(values, 1)
    exponents = ((peaks.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    codes = encode_e4m3(values * ((254 - exponents) << 23).to(tl.float32, bitcast=True))
    powers = (exponents << 23).to(tl.float32, bitcast=True) + peaks * 0.0  # keeps a NaN
    if scales is None:  # a power of two times a code is exact in the model's dtype
        rounded = decode_e4m3(codes).to(tl.float32) * powers
        tl.store(out + place * K + channels, rounded, channels < K)
    else:
        tl.store(out + place * K + channels, codes, channels < K)
        tl.store(scales + place * tl.cdiv(K, BLOCK) + blocks, powers, blocks * BLOCK < K)
