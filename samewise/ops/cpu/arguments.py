"""A kernel's arguments: a NamedTuple on the host, and a run of 64-bit words to the kernel.

A field is an int, a bool, a float (float32), another such NamedTuple, or a tensor under one of
the annotations below. The kernel sees a tensor as a pointer, and None as the null pointer.
"""

import struct
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

import torch
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from torch import Tensor

from samewise.ops.cpu.staging import Staged, Value, llvm_type, primitive
from samewise.ops.cpu.vectors import address_of, pointer_to

Floats = Annotated[Any, types.float32, torch.float32]
Ints = Annotated[Any, types.int32, torch.int32]
Longs = Annotated[Any, types.int64, torch.int64]
Bytes = Annotated[Any, types.uint8, None]  # of a tensor of any dtype


class _Rows(NamedTuple):
    data: Floats
    stride: int
    width: int


Rows = Annotated[Any, _Rows]  # an activation: `row(x, i)` points at `x.width` floats


@primitive
def row(x: Staged, index: Staged) -> Staged:
    words = Value(x.code, types.CPointer(types.int64))
    return pointer_to(_constant(words[0]), types.float32) + index * _constant(words[1])


@primitive
def present(x: Staged) -> Staged:
    """Whether a pointer or `Rows` argument was given."""
    if isinstance(x.kind, Record):
        x = row(x, 0)
    return address_of(x) != 0


def to_words(value: Any, annotation: Any) -> list[int]:
    if annotation in (int, bool):
        return [int(value)]
    if annotation is float:
        return [int.from_bytes(struct.pack("f", value), "little")]
    if value is None:
        return [0] * _size(annotation)
    if annotation is Rows:
        return [*to_words(value, Floats), value.stride(0), value.shape[1]]
    if isinstance(value, Tensor):
        if get_args(annotation)[2] not in (value.dtype, None):
            raise TypeError(f"the kernel takes {get_args(annotation)[2]}, not {value.dtype}")
        if value.dim() and value.shape[-1] > 1 and value.stride(-1) != 1:
            raise ValueError("the kernel needs a tensor whose channels are adjacent in memory")
        return [value.data_ptr()]
    fields = zip(value, annotation.__annotations__.values(), strict=True)
    return [word for field, kind in fields for word in to_words(field, kind)]


class Record(types.Type):
    """The kernel's view of a NamedTuple: the address of its first word."""

    def __init__(self, fields: type) -> None:
        self.fields = fields
        super().__init__(f"{fields.__module__}.{fields.__qualname__}")

    @property
    def key(self) -> type:
        return self.fields


@register_model(Record)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record: Record) -> None:
        super().__init__(manager, record, ir.IntType(64).as_pointer())


def kernel_type(annotation: Any) -> types.Type:
    scalars = {int: types.int64, bool: types.int64, float: types.float32}
    if annotation in scalars:
        return scalars[annotation]
    if annotation is Rows:
        return Record(_Rows)
    return types.CPointer(get_args(annotation)[1]) if get_args(annotation) else Record(annotation)


@cache
def _size(annotation: Any) -> int:
    kind = kernel_type(annotation)
    return sum(map(_size, kind.fields.__annotations__.values())) if isinstance(kind, Record) else 1


@infer_getattr
class _Fields(AttributeTemplate):
    key = Record

    def generic_resolve(self, record: Record, name: str) -> types.Type | None:
        annotations = record.fields.__annotations__
        return kernel_type(annotations[name]) if name in annotations else None


@lower_getattr_generic(Record)
def _read_field(_: Any, into: ir.IRBuilder, record: Record, words: ir.Value, name: str) -> ir.Value:
    annotations = record.fields.__annotations__
    before = list(annotations.values())[: list(annotations).index(name)]
    word = into.gep(words, [ir.IntType(64)(sum(map(_size, before)))])
    kind = kernel_type(annotations[name])
    if isinstance(kind, Record):
        return word
    return _constant(Value(into.load(into.bitcast(word, llvm_type(kind).as_pointer())), kind)).code


def _constant(loaded: Value) -> Value:
    """Arguments never change, so LLVM may read them once, outside any loop."""
    loaded.code.set_metadata("invariant.load", loaded.code.module.add_metadata([]))
    return loaded
