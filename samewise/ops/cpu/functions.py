"""Elementwise functions of float32 vectors and scalars."""

import math
from typing import get_args

from numba.types import float32, int16, uint8, uint16, uint32

from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.staging import Staged, primitive
from samewise.ops.cpu.vectors import (
    absolute,
    bitcast,
    convert,
    fma,
    from_float16,
    maximum,
    minimum,
    scale,
    select,
    split_exponent,
)
from samewise.ops.specs import Function

LOG2_E = math.log2(math.e)
FUNCTIONS = get_args(Function)  # kernels take a function as its index here
IDENTITY, SILU, SIGMOID, GELU_TANH, RELU2, SOFT_CAP, SWIGLU_OAI = map(
    FUNCTIONS.index, ("identity", "silu", "sigmoid", "gelu_tanh", "relu2", "soft_cap", "swiglu_oai")
)


@primitive
def exp2(x: Staged, degree: int = 6) -> Staged:
    """2 ** x for x up to 128. Degree 6 is good to the last bit or two."""
    exponent, fraction = split_exponent(convert(x, float32))
    series: Staged = math.log(2) ** degree / math.factorial(degree)
    for power in reversed(range(degree)):
        series = fma(fraction, series, math.log(2) ** power / math.factorial(power))
    return scale(series, exponent)


@primitive
def exp(x: Staged) -> Staged:
    return exp2(minimum(x * LOG2_E, 128.0))


@primitive
def sigmoid(x: Staged) -> Staged:
    return 1.0 / (1.0 + exp(-x))


@primitive
def tanh(x: Staged) -> Staged:
    return fma(sigmoid(x + x), 2.0, -1.0)


@helper
def activate(function: int, x: Staged, limit: float) -> Staged:
    if function == SILU:
        return x * sigmoid(x)
    if function == SIGMOID:
        return sigmoid(x)
    if function == GELU_TANH:
        return x * sigmoid(x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
    if function == RELU2:
        return maximum(x, 0.0) * maximum(x, 0.0)
    if function == SOFT_CAP:
        return tanh(x / limit) * limit
    if function == SWIGLU_OAI:
        return minimum(x, limit) * sigmoid(minimum(x, limit) * 1.702)
    return x


@primitive
def to_e4m3(x: Staged) -> Staged:
    """Round to nearest even, saturating at 448."""
    size = minimum(absolute(x), 448.0)
    bits = bitcast(size, uint32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = bitcast(size + 2.0**14, uint32)  # the sum's last bit is worth 2 ** -9
    code = select(x == x, select(size < 2.0**-6, subnormal, normal), 0x7F)
    return convert(code | ((bitcast(x, uint32) >> 24) & 0x80), uint8)


@primitive
def from_e4m3(codes: Staged) -> Staged:
    """A vector of codes, in the low byte of each lane, as floats. The NaN code reads as 480."""
    # One place below a float16's exponent, a code stands for its value over 256.
    halves = (bitcast(convert(codes, uint16) << 8, int16) >> 1) & -0x4080
    return from_float16(halves) * 256.0
