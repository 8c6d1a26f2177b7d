"""Ops that treat each row by itself."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.specs import Function, Norm
from samewise.ops.triton.elementwise import apply
from samewise.ops.triton.launch import begin, launch
from samewise.ops.triton.matmul import Matrix

_BLOCK = tl.constexpr(1024)  # channels in a program


def _grid(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], _BLOCK.value)


@triton.jit
def _place(width):
    """This program's row and channels, and which of them exist."""
    channels = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return tl.program_id(0).to(tl.int64), channels, channels < width


def embed(tokens: Tensor, table: Matrix, scale: float, first: int, dtype: torch.dtype) -> Tensor:
    values = table.weight.values
    out = values.new_empty(len(tokens), values.shape[1], dtype=dtype)
    launch(_embed, _grid(out), tokens, values, out, first, *values.shape, float(scale))
    return out


@triton.jit
def _embed(tokens, table, out, first, entries, width, scale):
    begin()
    row, channels, inside = _place(width)
    entry = tl.load(tokens + row).to(tl.int64) - first
    held = channels < tl.where((entry >= 0) & (entry < entries), width, 0)
    values = tl.load(table + entry * width + channels, held, 0.0).to(tl.float32)
    tl.store(out + row * width + channels, values * scale, inside)


def add(x: Tensor, y: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    y_stride = 0 if y is None else y.stride(0)
    launch(_add, _grid(out), x, y, out, x.shape[1], x.stride(0), y_stride, float(scale))
    return out


@triton.jit
def _add(x, y, out, width, x_stride, y_stride, scale):
    begin()
    row, channels, inside = _place(width)
    total = tl.load(x + row * x_stride + channels, inside).to(tl.float32)
    if y is not None:
        total += tl.load(y + row * y_stride + channels, inside).to(tl.float32)
    tl.store(out + row * width + channels, total * scale, inside)


def gate(x: Tensor, gates: Tensor, function: Function, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    strides = x.stride(0), gates.stride(0)
    launch(_gate, _grid(out), x, gates, out, x.shape[1], *strides, function, gates.shape[1] == 1)
    return out


@triton.jit
def _gate(x, gates, out, width, x_stride, stride, FUNCTION: tl.constexpr, SHARED: tl.constexpr):
    begin()
    row, channels, inside = _place(width)
    if SHARED:
        gate = tl.load(gates + row * stride)
    else:
        gate = tl.load(gates + row * stride + channels, inside, 0.0)
    values = tl.load(x + row * x_stride + channels, inside).to(tl.float32)
    tl.store(out + row * width + channels, values * apply(gate.to(tl.float32), FUNCTION), inside)


def concat(parts: Sequence[Tensor], heads: int, dtype: torch.dtype) -> Tensor:
    out = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts), dtype=dtype)
    start, head_size = 0, out.shape[1] // heads
    for part in parts:
        size = part.shape[1] // heads
        launch(_insert, _grid(part), part, out, part.stride(0), start, heads, size, head_size)
        start += size
    return out


@triton.jit
def _insert(
    part, out, stride, start, HEADS: tl.constexpr, SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr
):
    begin()
    row, channels, inside = _place(HEADS * SIZE)
    target = out + (row * HEADS + channels // SIZE) * HEAD_SIZE + start + channels % SIZE
    tl.store(target, tl.load(part + row * stride + channels, inside), inside)


def norm(x: Tensor, spec: Norm, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    runs, block = x.shape[1] // spec.group, triton.next_power_of_2(spec.group)
    together = min(triton.next_power_of_2(runs), max(_BLOCK.value // block, 1))
    launch(
        _norm, (len(x), triton.cdiv(runs, together)), x, spec.weight, residual, out,
        x.stride(0), 0 if residual is None else residual.stride(0), float(spec.eps),
        len(spec.weight), runs, spec.group, together, block, num_warps=8 if block > 2048 else 4,
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    x, weight, residual, out, x_stride, residual_stride, eps, WEIGHTS: tl.constexpr,
    RUNS: tl.constexpr, GROUP: tl.constexpr, TOGETHER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    runs = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    channels, inside = runs * GROUP + i, (runs < RUNS) & (i < GROUP)
    factors = tl.load(weight + runs * GROUP % WEIGHTS + i, inside)
    begin()
    values = tl.load(x + row * x_stride + channels, inside, 0.0).to(tl.float32)
    values *= inverse_rms(values, eps, GROUP) * factors
    if residual is not None:
        values += tl.load(residual + row * residual_stride + channels, inside).to(tl.float32)
    tl.store(out + row * RUNS * GROUP + channels, values, inside)


@triton.jit
def inverse_rms(runs, eps, GROUP: tl.constexpr):
    return tl.rsqrt(tl.sum(runs * runs, 1, keep_dims=True) / GROUP + eps)
