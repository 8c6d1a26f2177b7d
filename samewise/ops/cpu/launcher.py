"""Launches kernels at once, or records them so that one call can replay a whole step."""

import math
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samewise.ops.base import Program, Result
from samewise.ops.cpu.arguments import to_words
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.memory import reserve
from samewise.ops.cpu.threads import CALL_WORDS, thread_pool


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads, self._pool = threads, thread_pool(threads)
        self._blocks: dict[str, list[memoryview]] = defaultdict(list)  # by pool
        self._recording: _Recording | None = None

    def live(self, x: Tensor) -> Tensor:
        """An int32 `[1]` that holds, when the kernel runs, how many rows of `x` count."""
        if self._recording is None:
            return torch.tensor([len(x)], dtype=torch.int32)
        return self._recording.rows

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for a result. In a recording it is reused once Python lets go of it."""
        if self._recording is None:
            return torch.empty(shape, dtype=dtype)
        return self._recording.allocate(shape, dtype)

    def launch(self, kernel: Kernel, arguments: tuple, weights: Tensor | None = None) -> None:
        """`weights` is `[..., bytes]`, if work items read that in order: it is fetched early."""
        words = array("q", to_words(arguments, type(arguments)))
        call = array("q", [*kernel.addresses, words.buffer_info()[0], 0, 0, 0])
        if self._recording is None:
            self._pool.run(call)
            return
        recording = self._recording
        recording.held += [words, *recording.foreign_tensors(arguments)]
        if recording.calls is None:
            recording.calls = array("q")
            recording.segments.append(partial(self._pool.run, recording.calls))
        if weights is not None:
            _announce(recording.calls, weights)
        recording.calls.extend(call)

    def outside(self, fill: Callable[[Tensor, Tensor], None], x: Tensor, channels: int) -> Tensor:
        out = self.empty(len(x), channels)
        if self._recording is None:
            fill(x, out)
        else:
            self._recording.interrupt(fill, x, out)
        return out

    def record(self, function: Callable[[], Result], rows: Tensor, pool: str) -> Program[Result]:
        self._recording = recording = _Recording(rows, self._blocks[pool])
        try:
            with _ViewsOnly():
                result = function()
        finally:
            self._recording = None

        def replay() -> Result:
            for segment in recording.segments:
                segment()
            return result

        return Program(replay)


def _announce(calls: array, weights: Tensor) -> None:
    """Make `weights` the next ones for the calls that have none yet."""
    size = weights.shape[-1]
    for end in range(len(calls), 0, -CALL_WORDS):
        if calls[end - 3]:
            break
        calls[end - 3 : end] = array("q", [weights.data_ptr(), weights.numel() // size, size])


class _Recording:
    def __init__(self, rows: Tensor, blocks: list[memoryview]) -> None:
        self.rows = rows
        self.segments: list[Callable[[], None]] = []
        self.calls: array | None = None  # of the last segment, while more can join it
        self.held: list[Any] = []  # what the recorded addresses point into
        self._blocks, self._free = blocks, list(blocks)
        self._by_address: dict[int, memoryview] = {}

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        fitting = [index for index, block in enumerate(self._free) if len(block) >= size]
        if fitting:  # the smallest, and of those the last freed: it is likely still in cache
            block = self._free.pop(min(reversed(fitting), key=lambda at: len(self._free[at])))
        else:
            block = reserve(size)
            self._blocks.append(block)
        lease = block[:size]  # lives as long as the tensor or any view of it
        weakref.finalize(lease, self._free.append, block)
        tensor = torch.frombuffer(lease, dtype=dtype).view(shape)
        self._by_address[tensor.data_ptr()] = block
        return tensor

    def foreign_tensors(self, arguments: tuple) -> list[Tensor]:
        found = []
        for argument in arguments:
            if isinstance(argument, tuple):
                found += self.foreign_tensors(argument)
            elif isinstance(argument, Tensor) and self._block_of(argument) is None:
                found.append(argument)
        return found

    def interrupt(self, fill: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor) -> None:
        x, out, rows = self._alias(x), self._alias(out), self.rows
        self.segments.append(lambda: fill(x[: int(rows)], out[: int(rows)]))
        self.calls = None

    def _block_of(self, x: Tensor) -> memoryview | None:
        return self._by_address.get(x.untyped_storage().data_ptr())

    def _alias(self, x: Tensor) -> Tensor:
        """The same memory, in a tensor that does not keep it from being reused."""
        if (block := self._block_of(x)) is None:
            return x
        whole = torch.frombuffer(block, dtype=x.dtype)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())


class _ViewsOnly(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            raise RuntimeError(f"{op} would not run on replay: use an op, or `Ops.outside`")
        return op(*args, **(kwargs or {}))
