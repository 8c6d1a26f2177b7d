"""What this CPU can do at best: read bandwidth, and peak bfloat16 and int8 operations a second.

python -m benchmarks.limits [THREADS]
"""

import json
import sys
import time
from typing import NamedTuple

import torch
from numba.types import int32, uint32

from samewise.contracts.platform import usable_cores
from samewise.ops.cpu.arguments import Bytes, Floats
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.dots import HAS_VNNI, dot_bytes
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.memory import reserve_tensor
from samewise.ops.cpu.staging import Variable, loop, primitive
from samewise.ops.cpu.vectors import (
    HAS_BF16_DOT,
    LANES,
    SUM_VECTORS,
    bitcast,
    dot_bfloat16,
    fma,
    load,
    prefetch,
    splat,
    store,
)

_BYTES = 1 << 30  # far more than any cache holds
_ITEM_BYTES = 1 << 20
_TURNS = 100_000


class Limits(NamedTuple):
    read_bytes_per_s: float
    bfloat16_flops: float  # float32's, on a CPU with no bfloat16 instruction
    int8_ops: float

    def seconds(self, read_bytes=0, flops=0):
        """The least time for a step that reads and computes so much."""
        return max(read_bytes / self.read_bytes_per_s, flops / self.bfloat16_flops)


class _Work(NamedTuple):
    items: int
    data: Floats


def _plan(a: _Work, threads: int) -> int:
    return a.items


def _kernel(body):
    body = primitive(body)

    def run(a: _Work, item: int, scratch: Bytes) -> None:
        body(a.data, item, scratch)

    return Kernel(_plan, run)


def _reader(streams, ahead):
    def read(data, item, scratch):
        size = _ITEM_BYTES // 4 // streams
        totals = [Variable(splat(0.0)) for _ in range(4)]
        for at in loop(0, size, 4 * LANES):
            for stream in range(streams):
                for line, total in enumerate(totals):
                    place = data + ((item * streams + stream) * size + at + line * LANES)
                    total.value += load(place)
                    if ahead:
                        prefetch(place + ahead // 4)
        store(bitcast(scratch, data.dtype), sum(total.value for total in totals))

    return _kernel(read)


def _multiplier(dtype, dot, fused=True):
    def multiply(data, item, scratch):
        data = bitcast(data, dtype or data.dtype)
        a, b, *firsts = (load(data + index * LANES) for index in range(SUM_VECTORS + 2))
        totals = [Variable(first) for first in firsts]
        for turn in loop(0, _TURNS):
            for index, total in enumerate(totals):
                # Where the product is an instruction of its own, a constant one would be hoisted.
                fresh = load(data + ((turn & 7) * SUM_VECTORS + index) * LANES)
                total.value = dot(total.value, a, b if fused else fresh)
        store(bitcast(scratch, data.dtype), sum(total.value for total in totals))

    return _kernel(multiply)


def _float_dot(total, a, b):
    if HAS_BF16_DOT:
        return dot_bfloat16(total, bitcast(a, uint32), bitcast(b, uint32))
    return fma(a, b, total)


def _byte_dot(total, a, b):
    return dot_bytes(total, a, b, nibbles=True)  # the quickest of AVX2's forms


def measure(threads=None):
    """The best of several tries, and for reading the best of several patterns. About a second."""
    threads = threads or usable_cores()
    launcher, data = Launcher(threads), reserve_tensor(_BYTES).view(torch.float32).fill_(1)

    def rate(kernel, items):
        times = []
        for _ in range(8):
            began = time.perf_counter()
            launcher.launch(kernel, _Work(items, data))
            times.append(time.perf_counter() - began)
        return items / min(times)

    readers = [_reader(streams, ahead) for streams in (1, 2, 4) for ahead in (0, 2048)]
    lane_steps = _TURNS * SUM_VECTORS * LANES
    rates = [_ITEM_BYTES * rate(reader, _BYTES // _ITEM_BYTES) for reader in readers]
    floats, integers = _multiplier(None, _float_dot), _multiplier(int32, _byte_dot, HAS_VNNI)
    return Limits(
        max(rates),
        lane_steps * (4 if HAS_BF16_DOT else 2) * rate(floats, 32 * threads),
        lane_steps * 8 * rate(integers, 32 * threads),
    )


if __name__ == "__main__":
    limits = measure(*map(int, sys.argv[1:]))
    print(json.dumps({name: float(f"{value:.4g}") for name, value in limits._asdict().items()}))
