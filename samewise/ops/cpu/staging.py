"""Primitives: Python functions that run while a kernel compiles, and emit its instructions.

A primitive receives `Value`s and combines them with ordinary operators. Python's own loops and
lists unroll, which is how a tile keeps its sums in registers; `loop` and `when` emit real control
flow. Kernels call primitives, and use the same operators on vectors and pointers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

Staged = Any  # a Value inside a primitive; a vector, pointer or scalar inside a kernel

_builders: list[ir.IRBuilder] = []  # Numba compiles under one lock


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(llvm_type(vector.dtype), vector.lanes))


def llvm_type(kind: types.Type) -> ir.Type:
    return default_manager.lookup(kind).get_value_type()


def builder() -> ir.IRBuilder:
    return _builders[-1]


class Value:
    def __init__(self, code: ir.Value, kind: types.Type) -> None:
        self.code, self.kind = code, kind
        self.dtype = getattr(kind, "dtype", kind)

    def like(self, dtype: types.Type) -> types.Type:
        """This value's shape with another element type."""
        return Vector(dtype, self.kind.lanes) if isinstance(self.kind, Vector) else dtype

    def to(self, kind: types.Type) -> "Value":
        """Convert each element numerically, and spread a scalar over a vector's lanes."""
        dtype = getattr(kind, "dtype", kind)
        code = self.code
        if dtype != self.dtype:
            code = getattr(builder(), _conversion(self.dtype, dtype))(
                code, llvm_type(self.like(dtype))
            )
        if isinstance(kind, Vector) and not isinstance(self.kind, Vector):
            empty = llvm_type(kind)(ir.Undefined)
            first = builder().insert_element(empty, code, ir.IntType(32)(0))
            code = builder().shuffle_vector(first, empty, lane_list([0] * kind.lanes))
        return Value(code, kind)

    def __getitem__(self, index: Staged) -> "Value":
        if isinstance(self.kind, Vector):
            return Value(builder().extract_element(self.code, lift(index).code), self.dtype)
        return Value(builder().load((self + index).code), self.dtype)

    def __setitem__(self, index: Staged, value: Staged) -> None:
        builder().store(lift(value, self.dtype).code, (self + index).code)

    def __neg__(self) -> "Value":
        return self.arithmetic("mul", -1)

    def __add__(self, other: Staged) -> "Value":
        if isinstance(self.kind, types.CPointer):
            return Value(builder().gep(self.code, [lift(other, types.int64).code]), self.kind)
        return self.arithmetic("add", other)

    def arithmetic(self, name: str, other: Staged, swap: bool = False) -> "Value":
        a, b = unify(other, self) if swap else unify(self, other)
        column = 0 if isinstance(a.dtype, types.Float) else 1 if _signed(a.dtype) else 2
        return Value(getattr(builder(), _ARITHMETIC[name][column])(a.code, b.code), a.kind)

    def compare(self, symbol: str, other: Staged) -> "Value":
        a, b = unify(self, other)
        if isinstance(a.dtype, types.Float):
            emit = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            emit = builder().icmp_signed if _signed(a.dtype) else builder().icmp_unsigned
        return Value(emit(symbol, a.code, b.code), a.like(types.boolean))

    def __bool__(self) -> bool:
        raise TypeError("a primitive cannot branch on a value with `if`; use `when` or `select`")


_ARITHMETIC = {  # the instruction for floats, signed and unsigned integers
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "floordiv": ("", "sdiv", "udiv"),  # of values that are not negative
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _signed(dtype: types.Type) -> bool:
    return getattr(dtype, "signed", False)


def _conversion(source: types.Type, target: types.Type) -> str:
    wider = target.bitwidth > getattr(source, "bitwidth", 1)
    if isinstance(source, types.Float):
        if isinstance(target, types.Float):
            return "fpext" if wider else "fptrunc"
        return "fptosi" if _signed(target) else "fptoui"
    if isinstance(target, types.Float):
        return "sitofp" if _signed(source) else "uitofp"
    return ("sext" if _signed(source) else "zext") if wider else "trunc"


def lane_list(lanes: list[int]) -> ir.Constant:
    return ir.VectorType(ir.IntType(32), len(lanes))(lanes)


def lift(x: Staged, kind: types.Type | None = None) -> Value:
    """A Value from a Value or a Python number, converted to `kind` if that is given."""
    if isinstance(x, Value):
        return x if kind is None or kind == x.kind else x.to(kind)
    kind = kind or (types.float32 if isinstance(x, float) else types.int64)
    return Value(llvm_type(kind)([x] * kind.lanes if isinstance(kind, Vector) else x), kind)


def unify(*operands: Staged) -> list[Value]:
    """Bring operands to one type: a vector's if there is one, else a float's, else the widest."""

    def rank(x: Staged) -> tuple[bool, bool, int]:
        kind = lift(x).kind
        width = getattr(kind, "bitwidth", 1) if isinstance(x, Value) else 0
        return isinstance(kind, Vector), isinstance(kind, types.Float), width

    return [lift(x, lift(max(operands, key=rank)).kind) for x in operands]


def call(name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)


class Variable:
    """A value that changes from one turn of a `loop` to the next. It ends up in a register."""

    def __init__(self, first: Staged) -> None:
        first = lift(first)
        self._kind = first.kind
        self._slot = cgutils.alloca_once(builder(), first.code.type)
        self.value = first

    @property
    def value(self) -> Staged:
        return Value(builder().load(self._slot), self._kind)

    @value.setter
    def value(self, new: Staged) -> None:
        builder().store(lift(new, self._kind).code, self._slot)


def loop(start: Staged, stop: Staged, step: Staged = 1) -> Iterator[Staged]:
    """`for i in loop(...)` emits its body once, inside a loop that runs with the kernel."""
    bounds = (lift(x, types.int64).code for x in (start, stop, step))
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        # Unless LLVM takes these loops for the hottest, it spills their sums to keep constants.
        index.parent.terminator.set_weights([1000, 1])
        yield Value(index, types.int64)


def when(condition: Staged) -> AbstractContextManager:
    return builder().if_then(condition.code)


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`, with positional arguments: values, tuples and dtypes."""
    _register(function, lambda kinds: True, [(types.VarArg(types.Any),)])
    return function


def _register(function: Callable, accepts: Callable[[tuple], bool], patterns: list[tuple]) -> None:
    def emit(into: ir.IRBuilder, kinds: tuple, codes: list) -> Value | None:
        _builders.append(into)
        try:
            return _join(function(*map(_split, codes, kinds)))
        finally:
            _builders.pop()

    @cache
    def result_type(kinds: tuple) -> types.Type:
        """Found by a rehearsal, into a function that is thrown away."""
        signature = ir.FunctionType(ir.VoidType(), [llvm_type(kind) for kind in kinds])
        draft = ir.Function(ir.Module(), signature, "draft")
        result = emit(ir.IRBuilder(draft.append_basic_block()), kinds, list(draft.args))
        return types.none if result is None else result.kind

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, kinds: tuple, keywords: dict) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            return result_type(kinds)(*kinds) if accepts(kinds) and not keywords else None

    def lower(context: Any, into: ir.IRBuilder, signature: Any, codes: list) -> ir.Value:
        result = emit(into, signature.args, codes)
        return context.get_dummy_value() if result is None else result.code

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _split(code: ir.Value, kind: types.Type) -> Staged:
    if isinstance(kind, types.NumberClass):
        return kind.instance_type
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_split, cgutils.unpack_tuple(builder(), code, len(kind)), kind))
    return Value(code, kind)


def _join(result: Staged) -> Value | None:
    if not isinstance(result, tuple | list):
        return None if result is None else lift(result)
    parts = [lift(part) for part in result]
    kind = types.BaseTuple.from_types([part.kind for part in parts])
    code = llvm_type(kind)(ir.Undefined)
    for index, part in enumerate(parts):
        code = builder().insert_value(code, part.code, index)
    return Value(code, kind)


def _define_operators() -> None:
    def has_vector(kinds: tuple) -> bool:
        return any(isinstance(kind, Vector) for kind in kinds)

    def starts_with(first: type) -> Callable[[tuple], bool]:
        return lambda kinds: isinstance(kinds[0], first)

    mixed = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for name in _ARITHMETIC:
        if name != "add":
            setattr(Value, f"__{name}__", partialmethod(Value.arithmetic, name))
        setattr(Value, f"__r{name}__", partialmethod(Value.arithmetic, name, swap=True))
        for prefix in ("", "i"):
            _register(getattr(operator, f"__{prefix}{name}__"), has_vector, mixed)
    for name, symbol in _COMPARISONS.items():
        setattr(Value, f"__{name}__", partialmethod(Value.compare, symbol))
        _register(getattr(operator, name), has_vector, mixed)
    _register(operator.neg, has_vector, [(Vector,)])
    _register(operator.getitem, starts_with(Vector), [(Vector, types.Integer)])
    for function in (operator.add, operator.iadd):
        _register(function, starts_with(types.CPointer), [(types.CPointer, types.Integer)])


_define_operators()
