"""Arithmetic that kernels share."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samewise.ops.triton.launch import COMPILED


@triton.jit
def dot(a, b, total):
    """total + a b. The interpreter's own product is BLAS's, whose bits depend on a row's place."""
    if COMPILED:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return total + tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def apply(x, FUNCTION: tl.constexpr, limit=0.0):
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "soft_cap":
        x = limit * tanh(x / limit)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def apply_gated(gate, up, FUNCTION: tl.constexpr, limit):
    if FUNCTION == "swiglu_oai":
        gate = tl.where(gate > limit, limit, gate)
        return (clamp(up, limit) + 1) * gate * tl.sigmoid(1.702 * gate)
    else:
        return apply(gate, FUNCTION, limit) * up


@triton.jit
def clamp(x, limit):
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def encode_e4m3(x):
    """Float32 to the byte of the nearest float8_e4m3fn, saturating. It needs no FP8 hardware."""
    size = tl.abs(clamp(x, 448.0))
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum rounds to 2 ** -9
    code = tl.where(size < 0.015625, subnormal, tl.where(x == x, normal, 127))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 128)).to(tl.uint8)


@triton.jit
def decode_e4m3(code):
    """The float16 value of a float8_e4m3fn's byte. Before SM 89, NaN reads as 480."""
    if COMPILED and cuda_capability_geq(8, 9):
        return code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = code.to(tl.uint16)
        bits = ((wide & 128) << 8) | ((wide & 127) << 7)
        return bits.to(tl.float16, bitcast=True) * 256
