"""Low-precision weights in the matrix product and the embedding lookup.

Where a scheme is fast, the codes go to the matrix instructions as they are. Elsewhere each tile of
them is unpacked in registers to the model's dtype.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.contracts.schemes import Scheme
from samewise.ops.triton import rounding
from samewise.ops.triton.elementwise import decode_e4m3, dot
from samewise.ops.triton.launch import COMPILED, begin, gpu, launch
from samewise.ops.triton.rounding import rotate
from samewise.ops.triton.tiles import ROOMY_SMS, ProductTile
from samewise.ops.weights import Weight


def is_native(scheme: Scheme) -> bool:
    return scheme.is_fast(gpu().sm or 90)  # the interpreter can do what any GPU can


def codes_of(weight: Weight) -> Tensor:
    """Triton has no FP8 type before SM 89."""
    values = weight.values
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


def adapt_tile(tile: ProductTile, scheme: Scheme) -> ProductTile:
    """The tile for this scheme that has as many rows as a plain product's."""
    native = is_native(scheme)
    if tile.depth > 32 and gpu().sm:  # neither the smallest tile nor the interpreter's
        columns = min(tile.columns, 128)
        depth = 256 if tile.rows == 16 else 128 if native else 64
        stages = 4 if gpu().sm in ROOMY_SMS else 3
        tile = ProductTile(tile.rows, columns, depth, tile.warps, stages)
    if native and scheme.weight_format == "e4m3":
        # On SM 90, tiles under 64 columns would use another instruction, which rounds otherwise.
        columns = max(tile.columns, 64)
        # Each block's sum is kept beside the total, which would not fit 4 warps' registers.
        warps = 8 if columns == 128 and tile.rows >= 64 else tile.warps
        return tile._replace(columns=columns, depth=scheme.activation_block, warps=warps)
    return tile


@triton.jit
def sum_codes(
    x_rows, live, x_scales, places, w, w_scales, columns, K,
    CODES: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, since that one may stay in registers once unpacked."""
    operand: tl.constexpr = x_rows.dtype.element_ty
    shape: tl.constexpr = (columns.shape[0], x_rows.shape[0])
    total = tl.zeros(shape, tl.int32 if operand == tl.int8 else tl.float32)
    k = tl.arange(0, DEPTH)[:, None]
    for start in range(0, K, DEPTH):
        inside = live[None, :] & (k < K - start) if RAGGED else live[None, :]
        inputs = x_rows[None, :] + start + k
        if operand == tl.int8:
            codes = _load_codes(w, columns, start, K, RAGGED, DEPTH)
            total = tl.dot(codes, tl.load(inputs, inside, 0), total, out_dtype=tl.int32)
        elif operand == tl.uint8:  # a tile's depth is one block
            blocks, block = tl.cdiv(K, DEPTH), start // DEPTH
            scales = tl.load(x_scales + places * blocks + block, live, 0.0)[None, :]
            if BLOCK:
                scales = scales * tl.load(w_scales + columns * blocks + block)[:, None]
            codes = _load_codes(w, columns, start, K, RAGGED, DEPTH)
            total = tl.fma(_dot_e4m3(codes, tl.load(inputs, inside, 0)), scales, total)
        else:
            weights = _unpack(w, w_scales, columns, start, K, CODES, BLOCK, RAGGED, DEPTH)
            values = tl.load(inputs, inside, 0.0)
            total = dot(weights.to(operand), values, total)
    result = total.to(tl.float32)
    if not BLOCK:
        result *= tl.load(w_scales + columns)[:, None]
    if x_scales is not None and operand != tl.uint8:
        result *= tl.load(x_scales + places, live, 0.0)[None, :]
    return result.T


@triton.jit
def _dot_e4m3(a, b):
    if COMPILED:
        return tl.dot(a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True))
    else:
        return dot(decode_e4m3(a), decode_e4m3(b), 0.0)


@triton.jit
def _load_codes(w, columns, start, length, RAGGED: tl.constexpr, COUNT: tl.constexpr):
    """`COUNT` bytes of each of the weight's rows, which are `length` long."""
    at = start + tl.arange(0, COUNT)[None, :]
    pointers = w + columns[:, None] * length + at
    return tl.load(pointers, at < length, 0) if RAGGED else tl.load(pointers)


@triton.jit
def _unpack(
    w, scales, columns, start, K,
    CODES: tl.constexpr, BLOCK: tl.constexpr, RAGGED: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Float32 `[columns, DEPTH]`. A scale of the whole row is left to the caller."""
    if CODES == "int8":
        values = _load_codes(w, columns, start, K, RAGGED, DEPTH).to(tl.float32)
    elif CODES == "e4m3":
        values = decode_e4m3(_load_codes(w, columns, start, K, RAGGED, DEPTH)).to(tl.float32)
    else:
        first = tl.multiple_of(start // 2, DEPTH // 2)
        pairs = _load_codes(w, columns, first, K // 2, RAGGED, DEPTH // 2).to(tl.int32)
        values = tl.interleave(_nibble(pairs & 15, CODES), _nibble(pairs >> 4, CODES))
    if BLOCK:
        SPAN: tl.constexpr = min(BLOCK, DEPTH)
        factors = _load_codes(
            scales, columns, start // BLOCK, tl.cdiv(K, BLOCK), RAGGED, DEPTH // SPAN
        )
        if factors.dtype == tl.uint8:
            factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        runs = values.reshape(columns.shape[0], DEPTH // SPAN, SPAN)
        values = (runs * factors.to(tl.float32)[:, :, None]).reshape(columns.shape[0], DEPTH)
    return values


@triton.jit
def _nibble(code, CODES: tl.constexpr):
    """By bits, since converting an integer is slow."""
    if CODES == "int4":
        return (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:  # in a float32's lowest binades, subnormals included
        return ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126


def embed(tokens: Tensor, table: Weight, scale: float, first: int, dtype: torch.dtype) -> Tensor:
    scheme, width = table.scheme, table.channels
    assert scheme is not None
    out = tokens.new_empty(len(tokens), width, dtype=dtype)
    launch(
        _embed_codes, (len(tokens), triton.cdiv(width, 512)),
        tokens, codes_of(table), table.scales, out, first, len(table.values), width, float(scale),
        scheme.weight_format, scheme.weight_block, rounding.stages(scheme, width), 512,
    )  # fmt: skip
    return out


@triton.jit
def _embed_codes(
    tokens, w, scales, out, first, entries, K, scale,
    CODES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    begin()
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    entry = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64) - first
    held = (entry >= 0) & (entry < entries)
    entry = tl.where(held, entry, 0)
    values = _unpack(w, scales, entry, start, K, CODES, BLOCK, True, DEPTH).reshape(DEPTH)
    if not BLOCK:
        values *= tl.load(scales + entry)
    channels = start + tl.arange(0, DEPTH)
    values = tl.where(held, rotate(values, STAGES) * scale, 0.0)
    tl.store(out + row * K + channels, values, channels < K)
