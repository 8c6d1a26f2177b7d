"""The instructions that low-precision products rest on, for each kind of CPU."""

from collections.abc import Callable

import torch
from numba.types import int8, int16, int32, uint16, uint32

from samewise.ops.cpu.staging import Staged, Value, Vector, call, lane_list, llvm_type
from samewise.ops.cpu.vectors import FEATURES, LANES, bitcast, convert, load, select, shuffle

HAS_VNNI = bool(FEATURES & {"avx512vnni", "avxvnni"})


def input_offset(nibbles: bool) -> int:
    """What `dot_bytes` needs added to the inputs: x86 multiplies unsigned bytes by signed ones."""
    return 128 if HAS_VNNI or (nibbles and "avx2" in FEATURES) else 0


def dot_bytes(sums: Staged, inputs: Staged, weights: Staged, nibbles: bool) -> Staged:
    """Add to each int32 lane the four products of the bytes in that lane of the other two.

    Inputs are within 127 of `input_offset`. Weights are signed, and -8 to 7 if `nibbles`.
    """
    operands = sums, bitcast(inputs, int32), bitcast(weights, int32)
    if "avx512vnni" in FEATURES:
        return _in_registers(16, _vnni, *operands)
    if "avxvnni" in FEATURES:
        return _in_registers(8, _vnni, *operands)
    if "avx2" in FEATURES:
        return _in_registers(8, _avx2_nibbles if nibbles else _avx2_bytes, *operands)
    return _in_registers(4, _neon if "dotprod" in FEATURES else _portable, *operands)


def e4m3_pairs(codes: Staged) -> Staged:
    """The bytes at `codes` as a vector of bfloat16 pairs. Needs AVX-512."""
    codes = _load_extended(codes)
    # Shifted into place, a code lacks only the exponent's bias, or more if it is subnormal.
    subnormals = _bfloat16_bits(tuple(code / 512 for code in range(8)))
    lacking = _look_up([bits - (code << 4) for code, bits in enumerate(subnormals)] * 2, codes)
    return bitcast((codes << 4 & 0x87F0) + select(codes & 0x78 == 0, lacking, 120 << 7), uint32)


def nibble_pairs(codes: Staged, shift: int, values: tuple[float, ...]) -> Staged:
    """Likewise, for the four bits from `shift` on, which choose among `values`."""
    return bitcast(_look_up(_bfloat16_bits(values), _load_extended(codes) >> shift), uint32)


def _load_extended(codes: Staged) -> Staged:
    return convert(load(bitcast(codes, int8), lanes=2 * LANES), uint16)


def _look_up(table: list[int], indices: Staged) -> Staged:
    """For 32 lanes of uint16, the entry that the low four bits choose."""
    entries = Value(lane_list(table * 2), Vector(int32, 2 * LANES))
    return _intrinsic("x86.avx512.permvar.hi.512", indices.kind, convert(entries, uint16), indices)


def _bfloat16_bits(values: tuple[float, ...]) -> list[int]:
    return torch.tensor(values, dtype=torch.bfloat16).view(torch.uint16).tolist()


def _in_registers(lanes: int, dot: Callable[..., Staged], *operands: Staged) -> Staged:
    parts = [
        dot(*(shuffle(x, x, list(range(first, first + lanes))) for x in operands))
        for first in range(0, LANES, lanes)
    ]
    while len(parts) > 1:
        both = list(range(2 * parts[0].kind.lanes))
        parts = [shuffle(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _intrinsic(name: str, returns: Vector, *operands: Staged) -> Staged:
    return Value(call(f"llvm.{name}", llvm_type(returns), *(x.code for x in operands)), returns)


def _vnni(sums: Staged, inputs: Staged, weights: Staged) -> Staged:
    name = f"x86.avx512.vpdpbusd.{32 * sums.kind.lanes}"
    return _intrinsic(name, sums.kind, sums, inputs, weights)


def _avx2_nibbles(sums: Staged, inputs: Staged, weights: Staged) -> Staged:
    words = Vector(int16, 16)
    pairs = _intrinsic("x86.avx2.pmadd.ub.sw", words, bitcast(inputs, int8), bitcast(weights, int8))
    return sums + _intrinsic("x86.avx2.pmadd.wd", sums.kind, pairs, pairs * 0 + 1)


def _avx2_bytes(sums: Staged, inputs: Staged, weights: Staged) -> Staged:
    """With the weights' signs moved to the inputs, a pair of products cannot saturate."""
    signs = bitcast(weights, int8)
    inputs, weights = (
        _intrinsic("x86.avx2.psign.b", signs.kind, x, signs) for x in (bitcast(inputs, int8), signs)
    )
    return _avx2_nibbles(sums, weights, inputs)


def _neon(sums: Staged, inputs: Staged, weights: Staged) -> Staged:
    operands = sums, bitcast(weights, int8), bitcast(inputs, int8)
    return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.kind, *operands)


def _portable(sums: Staged, inputs: Staged, weights: Staged) -> Staged:
    products = convert(bitcast(inputs, int8), int16) * convert(bitcast(weights, int8), int16)
    pairs = convert(shuffle(products, products, list(range(0, 16, 2))), int32) + convert(
        shuffle(products, products, list(range(1, 16, 2))), int32
    )
    return sums + shuffle(pairs, pairs, [0, 2, 4, 6]) + shuffle(pairs, pairs, [1, 3, 5, 7])
