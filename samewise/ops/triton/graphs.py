"""Recorded programs as CUDA graphs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import triton

from samewise.ops.base import Program, Result


def bucket(rows: int) -> int:
    """Powers of two up to 16, then ever finer steps, as padding costs ever more."""
    top = triton.next_power_of_2(rows)
    step = top if top <= 16 else max(min(top // 4, 64), 16, min(top // 8, 128), top // 32)
    return triton.cdiv(rows, step) * step


class Recorder:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pools: dict[str, Any] = defaultdict(torch.cuda.graph_pool_handle)

    def capture(self, function: Callable[[], Result], pool: str) -> Program[Result]:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache first.
        function()  # compiles the kernels, and makes the plans that they will read
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pools[pool], capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Result:
            graph.replay()
            return result

        return Program(replay)
