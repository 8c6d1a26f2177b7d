"""Compiles kernels when they are first launched, and keeps their machine code on disk.

Numba's own cache misses a change in another file, and needs its whole compiler to load. This one
is keyed on everything that a function reaches, and loads with LLVM alone.
"""

import dis
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from inspect import getfullargspec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types

from samewise.ops.cpu import arguments, staging, vectors

_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy", "torch"}
_engines: list[llvm.ExecutionEngine] = []  # they own the loaded code


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call a function that is written as they are."""
    return numba.njit(function, forceinline=True, **_OPTIONS)


class Kernel:
    """`plan(a, threads)` runs alone and returns a number of work items. Then any thread may
    `run(a, item, scratch)` each, so bits must not depend on how the work was cut up.

    Both annotate `a` with its NamedTuple. See `threads` for `scratch`.
    """

    def __init__(self, plan: Callable[..., int], run: Callable[..., None]) -> None:
        self.plan, self.run = plan, run

    @cached_property
    def addresses(self) -> list[int]:
        return [machine_code(self.plan), machine_code(self.run)]


@cache
def machine_code(function: Callable[..., Any]) -> int:
    """The address of the function, in Numba's convention: `status f(result*, error*, ...)`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "samewise" / "kernels" / f"{function.__name__}-{fingerprint(function)}"
    try:
        compiled = path.read_bytes()
    except OSError:
        result = compile_function(function)
        _, _, (code, _) = result.library.serialize_using_object_code()
        compiled = result.fndesc.mangled_name.encode() + b"\n" + code
        with suppress(OSError):  # with no writable cache, each start compiles
            _write_atomically(path, compiled)
    symbol, code = compiled.split(b"\n", 1)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(symbol.decode())


def compile_function(function: Callable[..., Any]) -> Any:
    spec = getfullargspec(function)
    signature = tuple(arguments.kernel_type(spec.annotations[name]) for name in spec.args)
    returns = types.int64 if spec.annotations["return"] is int else types.none
    return numba.njit(returns(*signature), **_OPTIONS)(function).overloads[signature]


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)


def fingerprint(function: Callable[..., Any]) -> str:
    return hashlib.sha256("\n".join([_toolchain(), *_describe(function, {})]).encode()).hexdigest()


@cache
def _toolchain() -> str:
    sources = [Path(str(module.__file__)).read_text() for module in (staging, arguments)]
    target = [vectors.CPU_NAME, *sorted(vectors.FEATURES), llvm.get_default_triple()]
    versions = [sys.version, numba.__version__, llvm.llvm_version_info]
    return repr([sources, target, versions, _OPTIONS])


def _describe(thing: Any, seen: dict[int, int]) -> Iterator[str]:
    """The code and constants that `thing` reaches outside libraries, alike in every process."""
    thing = getattr(thing, "py_func", getattr(thing, "__wrapped__", thing))
    parts: list[Any] = []
    if isinstance(thing, FunctionType | type) and _is_ours(thing.__module__):
        if id(thing) in seen:
            yield str(seen[id(thing)])
            return
        seen[id(thing)] = len(seen)
        parts = _parts_of_class(thing) if isinstance(thing, type) else _parts_of_function(thing)
    elif isinstance(thing, CodeType):
        parts = [thing.co_code, thing.co_names, thing.co_consts]
    elif isinstance(thing, tuple | list):
        parts = [len(thing), *thing, *([type(thing)] if hasattr(thing, "_fields") else [])]
    elif isinstance(thing, dict):
        parts = list(thing.items())
    elif isinstance(thing, set | frozenset):
        parts = sorted(thing, key=repr)
    elif isinstance(thing, ir.Type):
        yield str(thing)
    elif isinstance(thing, ModuleType) or hasattr(thing, "__code__"):
        yield thing.__name__
    else:
        yield repr(thing)
    for part in parts:
        yield from _describe(part, seen)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def _parts_of_class(cls: type) -> list[Any]:
    if cls.__module__ == staging.__name__:
        return []
    members = [getattr(member, "fget", member) for member in vars(cls).values()]
    methods = [member for member in members if isinstance(member, FunctionType)]
    return [getattr(cls, "__annotations__", {}), methods]


def _parts_of_function(function: FunctionType) -> list[Any]:
    if function.__module__ in (staging.__name__, arguments.__name__):
        return [function.__name__]  # the toolchain's description has their source
    names = _loaded(function.__code__, ("LOAD_GLOBAL",))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    reached += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [each for each in reached if isinstance(each, ModuleType)]:
        if _is_ours(module.__name__):
            attributes = _loaded(function.__code__, ("LOAD_ATTR", "LOAD_METHOD"))
            reached += [getattr(module, name) for name in attributes if hasattr(module, name)]
    return [function.__code__, function.__defaults__, function.__annotations__, reached]


@cache
def _loaded(code: CodeType, instructions: tuple[str, ...]) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname in instructions]
    for inner in code.co_consts:
        names += _loaded(inner, instructions) if isinstance(inner, CodeType) else []
    return names
