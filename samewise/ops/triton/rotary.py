"""Rotary positions, and the write into a cache laid out as `[pages, heads, page_size, size]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.specs import Norm, PagedCache
from samewise.ops.triton.elementwise import encode_e4m3
from samewise.ops.triton.launch import begin, launch
from samewise.ops.triton.rows import inverse_rms

_ELEMENTS = 1024  # in a program: as many whole heads as that holds


def angles(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    count = len(frequencies)
    out = frequencies.new_empty(len(positions), 2 * count)
    sizes = count, triton.next_power_of_2(count)
    launch(_angles, (len(out),), positions, frequencies, out, float(scale), *sizes, num_warps=2)
    return out


@triton.jit
def _angles(positions, frequencies, out, scale, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    begin()
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    turns = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + i, i < COUNT, 0.0)
    tl.store(out + row * 2 * COUNT + i, tl.cos(turns) * scale, i < COUNT)
    tl.store(out + row * 2 * COUNT + COUNT + i, tl.sin(turns) * scale, i < COUNT)


def rotate_and_cache(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    angles: Tensor | None,
    cache: PagedCache,
    slots: Tensor,
    q_norm: Norm | None,
    k_norm: Norm | None,
    dtype: torch.dtype,
) -> Tensor | None:
    """One launch, whose programs each take some heads of q, k or v."""
    declared = cache.declared
    out = None if q is None else q.new_empty(q.shape, dtype=dtype)
    q_heads = 0 if q is None else q.shape[1] // declared.key_size
    block = triton.next_power_of_2(max(declared.key_size, declared.value_size))
    together = max(_ELEMENTS // block, 1)
    kv_programs = triton.cdiv(declared.heads, together) * ((k is not None) + (v is not None))
    rows = next(len(part) for part in (q, k) if part is not None)
    launch(
        _rotate_and_cache, (rows, triton.cdiv(q_heads, together) + kv_programs),
        q, k, v, angles, slots, out, cache.keys, cache.values,
        *(0 if part is None else part.stride(0) for part in (q, k, v)),
        *_norm_arguments(q_norm, declared.key_size), *_norm_arguments(k_norm, declared.key_size),
        q_heads, declared.heads, declared.key_size, declared.value_size,
        0 if angles is None else angles.shape[1] // 2, cache.page_size, together, block,
    )  # fmt: skip
    return out


def _norm_arguments(norm: Norm | None, size: int) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    assert norm.group == len(norm.weight) == size, "a norm spans one head, and the heads share it"
    return norm.weight, float(norm.eps)


@triton.jit
def _rotate_and_cache(
    q, k, v, angles, slots, out, keys, values, q_stride, k_stride, v_stride,
    q_weight, q_eps, k_weight, k_eps,
    Q_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    HALF: tl.constexpr, PAGE: tl.constexpr, TOGETHER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    Q_PROGRAMS: tl.constexpr = (Q_HEADS + TOGETHER - 1) // TOGETHER
    K_PROGRAMS: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    row, part, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + row).to(tl.int64)
    begin()
    if part < Q_PROGRAMS:
        if q is not None:
            h = part * TOGETHER + tl.arange(0, TOGETHER)[:, None]
            inside = (h < Q_HEADS) & (i < KEY)
            turned = _rotate(q + row * q_stride, h, i, inside, angles, q_weight, q_eps, KEY, HALF)
            tl.store(out + (row * Q_HEADS + h) * KEY + i, turned, inside)
    elif k is not None:
        h = (part - Q_PROGRAMS) % K_PROGRAMS * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        entries = (slot // PAGE * HEADS + h) * PAGE + slot % PAGE
        if part < Q_PROGRAMS + K_PROGRAMS:
            inside = (h < HEADS) & (i < KEY)
            turned = _rotate(k + row * k_stride, h, i, inside, angles, k_weight, k_eps, KEY, HALF)
            _keep(keys + entries * KEY + i, turned, inside)
        elif v is not None:
            inside = (h < HEADS) & (i < VALUE)
            value = tl.load(v + row * v_stride + h * VALUE + i, inside, 0.0).to(tl.float32)
            _keep(values + entries * VALUE + i, value, inside)


@triton.jit
def _rotate(x, h, i, inside, angles, weight, eps, SIZE: tl.constexpr, HALF: tl.constexpr):
    """Channels `i` of heads `h`. Each is loaded again as its partner, which spares a shuffle."""
    own = tl.load(x + h * SIZE + i, inside, 0.0).to(tl.float32)
    if weight is not None:
        shrink = inverse_rms(own, eps, SIZE)
        own *= shrink * tl.load(weight + i, i < SIZE, 0.0)
    if angles is not None:
        turning = inside & (i < 2 * HALF)
        j = i + tl.where(i < HALF, HALF, -HALF)
        other = tl.load(x + h * SIZE + j, turning, 0.0).to(tl.float32)
        if weight is not None:
            other *= shrink * tl.load(weight + j, i < 2 * HALF, 0.0)
        angles += tl.program_id(0) * 2 * HALF + i % HALF
        cos, sin = tl.load(angles, i < 2 * HALF, 1.0), tl.load(angles + HALF, i < 2 * HALF, 0.0)
        own = own * cos + other * tl.where(i < HALF, -sin, sin)
    return own


@triton.jit
def _keep(target, x, inside):
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, encode_e4m3(x), inside)
    else:
        tl.store(target, x, inside)
