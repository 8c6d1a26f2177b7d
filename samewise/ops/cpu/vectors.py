"""Vector primitives, and all that the back end knows about instruction sets.

A vector has `LANES` elements on every CPU: LLVM spreads it over two AVX2 or four NEON registers.
"""

import platform
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.types import float32, int64, uint16, uint32

from samewise.ops.cpu.staging import (
    Staged,
    Value,
    Variable,
    Vector,
    builder,
    call,
    lane_list,
    lift,
    llvm_type,
    primitive,
    unify,
)

LANES = 16

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose a narrower target than the host.
CPU_NAME = config.CPU_NAME or llvm.get_host_cpu_name()
_FLAGS = config.CPU_FEATURES
_FLAGS = llvm.get_host_cpu_features().flatten() if _FLAGS is None else _FLAGS
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))
ARM = platform.machine() in ("aarch64", "arm64")
HAS_BF16_DOT = "avx512bf16" in FEATURES
# How many vectors of sums a tile can hold, with registers to spare for its operands.
SUM_VECTORS = 24 if "avx512f" in FEATURES else 6

_INT32 = ir.IntType(32)


def _overloaded(name: str, *operands: Staged) -> Value:
    values = unify(*operands)
    kind = values[0].kind
    codes = (value.code for value in values)
    return Value(call(f"llvm.{name}.{_suffix(kind)}", llvm_type(kind), *codes), kind)


def _suffix(kind: types.Type) -> str:
    if isinstance(kind, Vector):
        return f"v{kind.lanes}{_suffix(kind.dtype)}"
    return f"{'f' if isinstance(kind, types.Float) else 'i'}{kind.bitwidth}"


# Making and converting


@primitive
def splat(x: Staged, dtype: Any = float32) -> Staged:
    return lift(x, Vector(dtype, LANES))


@primitive
def lane_numbers() -> Staged:
    return Value(lane_list(list(range(LANES))), Vector(types.int32, LANES))


@primitive
def convert(x: Staged, dtype: Any) -> Staged:
    """Each element's value in another type. Floats become integers by truncation."""
    return x.to(x.like(dtype))


@primitive
def bitcast(x: Staged, dtype: Any) -> Staged:
    """The same bits as other elements, or the same address as a pointer to them."""
    kind = dtype
    if isinstance(x.kind, types.CPointer):
        kind = types.CPointer(dtype)
    elif isinstance(x.kind, Vector):
        kind = Vector(dtype, x.kind.lanes * x.dtype.bitwidth // dtype.bitwidth)
    return Value(builder().bitcast(x.code, llvm_type(kind)), kind)


def shuffle(a: Staged, b: Staged, lanes: list[int]) -> Staged:
    """The chosen lanes of a followed by b. For primitives only."""
    code = builder().shuffle_vector(a.code, b.code, lane_list(lanes))
    return Value(code, Vector(a.dtype, len(lanes)))


def in_pairs(combine: Callable[[Staged, Staged], Staged], parts: list[Staged]) -> Staged:
    """Combine a power of two of parts as a balanced tree. For primitives only."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return combine(in_pairs(combine, parts[:half]), in_pairs(combine, parts[half:]))


def join(parts: list[Staged]) -> Staged:
    """A power of two of vectors, end to end. For primitives only."""
    return in_pairs(lambda a, b: shuffle(a, b, list(range(2 * a.kind.lanes))), parts)


# Memory


@primitive
def load(pointer: Staged, count: Staged = None, fill: Staged = 0, lanes: int = LANES) -> Staged:
    """A vector. Given `count`, lanes from there on are not read, and hold `fill`."""
    kind = Vector(pointer.dtype, lanes)
    address = builder().bitcast(pointer.code, llvm_type(kind).as_pointer())
    if count is None:
        return Value(builder().load(address, align=1), kind)
    result = Variable(lift(fill, kind))
    with builder().if_else(lift(count).compare(">=", LANES).code, likely=True) as (whole, part):
        with whole:
            result.value = load(pointer)
        with part:
            arguments = address, _INT32(1), (lane_numbers() < count).code, result.value.code
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            result.value = Value(call(name, llvm_type(kind), *arguments), kind)
    return result.value


@primitive
def store(pointer: Staged, x: Staged, count: Staged = None) -> None:
    """Write a vector, or at most its first `count` lanes."""
    address = builder().bitcast(pointer.code, x.code.type.as_pointer())
    if count is None:
        builder().store(x.code, address, align=1)
        return
    with builder().if_else(lift(count).compare(">=", LANES).code, likely=True) as (whole, part):
        with whole:
            store(pointer, x)
        with part:
            arguments = x.code, address, _INT32(1), (lane_numbers() < count).code
            call(f"llvm.masked.store.{_suffix(x.kind)}.p0", ir.VoidType(), *arguments)


@primitive
def prefetch(pointer: Staged) -> None:
    """Start to fetch a line into the cache. Any address is safe."""
    address = bitcast(pointer, types.uint8).code
    call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))


@primitive
def address_of(pointer: Staged) -> Staged:
    return Value(builder().ptrtoint(pointer.code, llvm_type(int64)), int64)


@primitive
def pointer_to(address: Staged, dtype: Any) -> Staged:
    kind = types.CPointer(dtype)
    return Value(builder().inttoptr(address.code, llvm_type(kind)), kind)


@primitive
def pause() -> None:
    """One turn of a wait loop."""
    if ARM:
        call("llvm.aarch64.isb", ir.VoidType(), _INT32(15))
    else:
        call("llvm.x86.sse2.pause", ir.VoidType())


# Arithmetic, on vectors and scalars alike


@primitive
def fma(a: Staged, b: Staged, c: Staged) -> Staged:
    """a * b + c. Nothing else is ever fused or reordered, so bits follow from the source."""
    return _overloaded("fma", a, b, c) if ARM or "fma" in FEATURES else a * b + c


@primitive
def select(condition: Staged, a: Staged, b: Staged) -> Staged:
    a, b = unify(a, b)
    a, b = (x.to(condition.like(x.dtype)) if _is_vector(condition) else x for x in (a, b))
    return Value(builder().select(condition.code, a.code, b.code), a.kind)


def _is_vector(x: Staged) -> bool:
    return isinstance(x.kind, Vector)


@primitive
def maximum(a: Staged, b: Staged) -> Staged:
    """The larger one; `a` if either is NaN."""
    return select(a < b, b, a)


@primitive
def minimum(a: Staged, b: Staged) -> Staged:
    """The smaller one; `a` if either is NaN."""
    return select(a > b, b, a)


@primitive
def absolute(x: Staged) -> Staged:
    return _overloaded("fabs", x)


@primitive
def sqrt(x: Staged) -> Staged:
    return _overloaded("sqrt", x)


@primitive
def round_even(x: Staged) -> Staged:
    return _overloaded("roundeven", x)


@primitive
def split_exponent(x: Staged) -> Staged:
    """For `scale`: the nearest integer to x in some form, and the rest. x may be minus infinity."""
    if _has_scaling(x):
        rest = _masked("reduce", x.code, _INT32(8))
        return x - rest, rest
    x = maximum(x, -127.0)
    # Adding this rounds x to an integer, and leaves that plus the exponent's bias in the low bits.
    shifter = 1.5 * 2**23 + 127
    shifted = x + shifter
    return bitcast(bitcast(shifted, types.int32) << 23, float32), x - (shifted - shifter)


@primitive
def scale(x: Staged, exponent: Staged) -> Staged:
    return _masked("scalef", x.code, exponent.code) if _has_scaling(x) else x * exponent


def _has_scaling(x: Staged) -> bool:
    return "avx512dq" in FEATURES and x.kind == Vector(float32, LANES)


def _masked(name: str, x: ir.Value, other: ir.Value) -> Value:
    all_lanes, usual_rounding = ir.IntType(16)(-1), _INT32(4)
    code = call(
        f"llvm.x86.avx512.mask.{name}.ps.512", x.type, x, other, x, all_lanes, usual_rounding
    )
    return Value(code, Vector(float32, LANES))


# Across lanes


def _fold(x: Staged, combine: Callable[[Staged, Staged], Staged]) -> Staged:
    while (half := x.kind.lanes // 2) > 0:
        x = combine(*(shuffle(x, x, list(range(at, at + half))) for at in (0, half)))
    return x[0]


@primitive
def sum_lanes(x: Staged) -> Staged:
    return _fold(x, lambda a, b: a + b)


@primitive
def max_lanes(x: Staged) -> Staged:
    return _fold(x, maximum)


@primitive
def lane_bits(condition: Staged) -> Staged:
    """An integer whose bit i says whether the condition holds in lane i."""
    return Value(builder().bitcast(condition.code, llvm_type(uint16)), uint16).to(int64)


@primitive
def lowest_bit(bits: Staged) -> Staged:
    return Value(builder().cttz(bits.code, ir.IntType(1)(0)), bits.kind)


# Narrow floats, which travel as unsigned integers


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


@primitive
def to_bfloat16(x: Staged) -> Staged:
    """Round a float32 vector to nearest even."""
    if HAS_BF16_DOT:
        kind = x.like(uint16)
        rounded = call("llvm.x86.avx512bf16.cvtneps2bf16.512", _bfloats(LANES), x.code)
        return Value(builder().bitcast(rounded, llvm_type(kind)), kind)
    bits = bitcast(x, uint32)
    rounded = select(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
    return convert(rounded >> 16, uint16)


@primitive
def from_bfloat16(bits: Staged) -> Staged:
    return bitcast(convert(bits, uint32) << 16, float32)


@primitive
def from_float16(bits: Staged) -> Staged:
    halves = builder().bitcast(bits.code, ir.VectorType(ir.HalfType(), bits.kind.lanes))
    return Value(builder().fpext(halves, llvm_type(bits.like(float32))), bits.like(float32))


def _bfloats(lanes: int) -> ir.Type:
    return ir.VectorType(_BFLOAT, lanes)


_BFLOAT = _Bfloat()


@primitive
def dot_bfloat16(sums: Staged, a: Staged, b: Staged) -> Staged:
    """Add to each lane the two products of the pairs in a and b. Needs `HAS_BF16_DOT`."""
    pairs = (builder().bitcast(x.code, _bfloats(2 * LANES)) for x in (a, b))
    code = call("llvm.x86.avx512bf16.dpbf16ps.512", sums.code.type, sums.code, *pairs)
    return Value(code, sums.kind)
