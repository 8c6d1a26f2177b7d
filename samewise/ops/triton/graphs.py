"""Recorded programs as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from samewise.ops.base import Program, Result

_STEPS = {64: 16, 128: 32, 512: 64, 4096: 128}  # between the buckets of up to this many rows


def bucket(rows: int) -> int:
    """Powers of two up to 16, then ever smaller shares of padding, as it costs ever more."""
    top = triton.next_power_of_2(rows)
    if top <= 16:
        return top
    step = next((step for most, step in _STEPS.items() if rows <= most), top // 32)
    return triton.cdiv(rows, step) * step


def capture(function: Callable[[], Result], pool: Any) -> Program[Result]:
    function()  # compiles the kernels, and makes the plans that they will read
    graph = torch.cuda.CUDAGraph()
    # This empties the allocator's cache first. Once a capture has begun it cannot, and memory
    # that earlier steps left there would be missing. "thread_local" lets NCCL's watchdog run.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Result:
        graph.replay()
        return result

    return Program(replay)
