"""The matrix product and its epilogues.

Each output adds up its whole row of the weight in order, in one accumulator. No tile splits that
sum, so a row's result does not depend on the other rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from samewise.ops.specs import NO_ACTIVATION, Activation
from samewise.ops.triton.elementwise import apply, apply_gated, dot
from samewise.ops.triton.launch import COMPILED, begin, launch
from samewise.ops.triton.quantized import adapt_tile, codes_of, is_native, sum_codes
from samewise.ops.triton.rounding import round_input
from samewise.ops.triton.tiles import ProductTile
from samewise.ops.weights import Weight

_PREFETCH_BYTES = 1 << 24  # of a weight, well within the L2 cache
_CUBLAS_ROWS = 128
_BAND = tl.constexpr(8)  # row tiles that pass over the weight together, to share it in the L2 cache


@dataclass(frozen=True)
class Matrix:
    """`[N, K]` or `[E, N, K]` on the device. A gate's rows alternate with those that it gates."""

    weight: Weight
    bias: Tensor | None
    scale: Tensor | None
    activation: Activation

    @property
    def columns(self) -> int:
        return self.weight.values.shape[-2]

    @property
    def outputs(self) -> int:
        return self.columns // 2 if self.activation.gated else self.columns


class Groups(NamedTuple):
    """Rows that each go through their own matrix of a stack: out[i] comes from x[i // divisor]."""

    order: Tensor  # [P] every i, sorted by matrix
    tiles: Tensor  # [G, 3] first index into `order`, count up to the tile's rows, and matrix
    divisor: int


def pack(
    weight: Weight,
    bias: Tensor | None,
    scale: Tensor | None,
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
) -> Matrix:
    axis = weight.values.ndim - 2

    def place(part: Tensor) -> Tensor:
        part = part.to(device)
        if activation.gated:
            part = torch.stack(part.chunk(2, axis), axis + 1).flatten(axis, axis + 1)
        return part.contiguous()

    values = place(weight.values) if weight.scheme else place(weight.values).to(dtype)
    scales, bias, scale = (None if p is None else place(p) for p in (weight.scales, bias, scale))
    return Matrix(Weight(values, scales, weight.scheme), bias, scale, activation)


def matmul(
    x: Tensor,
    matrix: Matrix,
    tile: ProductTile,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """The product in `dtype`. Without `groups`, a stack's matrices each take one head of `x`."""
    values, activation, scheme = codes_of(matrix.weight), matrix.activation, matrix.weight.scheme
    heads = len(values) if values.ndim == 3 and groups is None else 1
    rows, depth = len(groups.order) if groups else len(x), x.shape[1] // heads
    out = x.new_empty(rows, heads * matrix.outputs, dtype=dtype)
    x_scales = None
    if scheme:
        tile = adapt_tile(tile, scheme)
        x, x_scales = round_input(x, heads, scheme, as_codes=is_native(scheme))
    row_tiles = len(groups.tiles) if groups else triton.cdiv(rows, tile.rows)
    column_tiles = triton.cdiv(matrix.columns, tile.columns)

    x_blocks = w_blocks = None
    aligned = (depth | x.stride(0) | int(x.storage_offset())) % 8 == 0
    if tile.bulk and not scheme and aligned and values.ndim == 2:
        x_blocks = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth])
        w_blocks = TensorDescriptor.from_tensor(values, [tile.columns, tile.depth])
    ahead = prefetch_length(values) if row_tiles == 1 else 0

    launch(
        _matmul, (row_tiles * column_tiles, heads),
        x, x_blocks, x_scales, values, w_blocks, matrix.weight.scales,
        matrix.bias, matrix.scale, residual, out,
        *(groups or (None, None, 1)), rows, row_tiles, ahead, matrix.columns, depth, matrix.outputs,
        x.stride(0), 0 if residual is None else residual.stride(0), float(activation.limit),
        activation.function, activation.gated, depth % tile.depth != 0,
        scheme and scheme.weight_format, scheme and scheme.weight_block,
        tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def prefetch_length(values: Tensor) -> int:
    """How many elements of each row to prefetch. Up to 8 threads share them, 16 bytes at a time."""
    if values.ndim > 2 or values.stride(0) * values.itemsize % 16:
        return 0
    length = min(values.shape[1] * values.itemsize, _PREFETCH_BYTES // len(values))
    return length // (8 * 16) * (8 * 16) // values.itemsize


def cublas_is_faster(
    x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype
) -> bool:
    """With few rows, or an epilogue that cuBLAS would leave to a second pass, it is not."""
    bare = matrix.bias is None and matrix.scale is None and matrix.activation == NO_ACTIVATION
    addable = residual is None or residual.dtype == dtype == x.dtype
    return x.is_cuda and len(x) >= _CUBLAS_ROWS and bare and addable and not matrix.weight.scheme


def cublas(x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Its order of addition follows the row count, so it serves only with determinism off."""
    w = matrix.weight.values.T
    if residual is not None:
        return torch.addmm(residual, x, w)
    return torch.mm(x, w) if dtype == x.dtype else torch.mm(x, w, out_dtype=dtype)


@triton.jit(do_not_specialize=["divisor", "row_count", "row_tiles", "ahead"])
def _matmul(
    x, x_blocks, x_scales, w, w_blocks, w_scales, bias, scale, residual, out,
    order, tiles, divisor, row_count, row_tiles, ahead,
    N, K, width, x_stride, residual_stride, limit,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, RAGGED: tl.constexpr,
    CODES: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The weight is `[N, K]` and a head's result `width` wide. RAGGED: DEPTH does not divide K."""
    band_size = _BAND * tl.cdiv(N, COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(row_tiles - band * _BAND, _BAND)
    row_tile, column_tile = band * _BAND + place % height, place // height
    first_column = column_tile * COLUMNS
    if ahead > 0:
        NIBBLES: tl.constexpr = CODES == "int4" or CODES == "e2m1"
        _prefetch(w, first_column, N, K // 2 if NIBBLES else K, ahead, COLUMNS)
    begin()

    head = tl.program_id(1)
    if tiles is None:
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        live, sources, member = rows < row_count, rows, head
    else:
        count = tl.load(tiles + 3 * row_tile + 1)
        if count == 0:
            return
        live, member = tl.arange(0, ROWS) < count, tl.load(tiles + 3 * row_tile + 2)
        rows = tl.load(order + tl.load(tiles + 3 * row_tile) + tl.arange(0, ROWS), live, 0)
        sources = rows // divisor
    columns = member.to(tl.int64) * N + tl.minimum(first_column + tl.arange(0, COLUMNS), N - 1)

    if w_blocks is not None:
        total = _sum_blocks(
            x_blocks, w_blocks, row_tile * ROWS, first_column, K, ROWS, COLUMNS, DEPTH
        )
    else:
        x_rows = x + sources.to(tl.int64) * x_stride + head * K
        if CODES is None:
            total = _sum_rows(x_rows, live, w + columns * K, K, RAGGED, DEPTH)
        else:
            places = sources * tl.num_programs(1) + head
            total = sum_codes(
                x_rows, live, x_scales, places, w, w_scales, columns, K, CODES, BLOCK, RAGGED, DEPTH
            )

    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    if scale is not None:
        total *= tl.load(scale + columns)[None, :]
    if GATED:
        gate, up = total.reshape(ROWS, COLUMNS // 2, 2).split()
        result = apply_gated(gate, up, FUNCTION, limit)
        outputs = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    else:
        result = apply(total, FUNCTION, limit)
        outputs = first_column + tl.arange(0, COLUMNS)[None, :]
    rows, inside = rows[:, None].to(tl.int64), live[:, None] & (outputs < width)
    if residual is not None:
        result += tl.load(residual + rows * residual_stride + outputs, inside).to(tl.float32)
    tl.store(out + (rows * tl.num_programs(1) + head) * width + outputs, result, inside)


@triton.jit
def _sum_rows(x_rows, live, w_rows, K, RAGGED: tl.constexpr, DEPTH: tl.constexpr):
    k = tl.arange(0, DEPTH)
    x, w = x_rows[:, None] + k[None, :], w_rows[None, :] + k[:, None]
    total = tl.zeros([x.shape[0], w.shape[1]], tl.float32)
    for start in range(0, K, DEPTH):
        if RAGGED:
            a = tl.load(x, live[:, None] & (k[None, :] < K - start), 0.0)
            b = tl.load(w, k[:, None] < K - start, 0.0)
        else:
            a, b = tl.load(x, live[:, None], 0.0), tl.load(w)
        total = dot(a, b, total)
        x += DEPTH
        w += DEPTH
    return total


@triton.jit
def _sum_blocks(
    x_blocks, w_blocks, first_row, first_column, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, K, DEPTH):
        a, b = x_blocks.load([first_row, start]), w_blocks.load([first_column, start])
        total = dot(a, b.T, total)
    return total


@triton.jit
def _prefetch(w, first_column, N, K, ahead, COLUMNS: tl.constexpr):
    """Fetch the start of each row into the L2 cache, while earlier kernels leave memory idle."""
    if COMPILED and cuda_capability_geq(9):
        PIECES: tl.constexpr = max(128 // COLUMNS, 1)  # a piece of a row for each thread
        thread, piece = tl.arange(0, COLUMNS * PIECES), ahead // PIECES
        column = tl.minimum(first_column + thread // PIECES, N - 1).to(tl.int64)
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2;", "=r,l,r",
            [w + column * K + thread % PIECES * piece, piece * w.dtype.element_ty.itemsize],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
