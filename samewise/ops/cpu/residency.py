"""Makes a pool's memory resident just before a step first writes it, on all threads at once.

On a virtual machine, a fresh huge page can take milliseconds. Left to the kernel that writes the
cache, each would hold up every other thread.
"""

from typing import NamedTuple

import torch
from numba.types import int64
from torch import Tensor

from samewise.ops.cpu.arguments import Bytes, Longs
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.memory import HUGE_PAGE, round_up
from samewise.ops.cpu.threads import atomic_add
from samewise.ops.cpu.vectors import pointer_to
from samewise.ops.specs import PagedCache

_SMALL_PAGE = 4096


class Residency:
    """Of the caches that share one pool's page numbers, which the pool hands out lowest first."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._caches: list[PagedCache] = []
        self._slots = 0  # how many are resident in every cache

    def add(self, cache: PagedCache) -> None:
        self._caches.append(cache)
        self._slots = 0

    def reach(self, slots: Tensor) -> None:
        if not self._caches or (last := int(slots.numpy().max())) < self._slots:
            return
        runs, reached = [], []
        for cache in self._caches:
            base, page_bytes = cache.keys.data_ptr(), cache.keys.shape[1]
            first = base + self._slots // cache.page_size * page_bytes
            end = round_up(base + (last // cache.page_size + 1) * page_bytes, HUGE_PAGE)
            end = min(end, base + cache.keys.numel())
            runs += [(at, min(at + HUGE_PAGE, end)) for at in range(first, end, HUGE_PAGE)]
            reached.append((end - base) // page_bytes * cache.page_size)
        self._slots = min(reached)
        self._launcher.launch(_TOUCH, _Runs(len(runs), torch.tensor(runs, dtype=torch.int64), 0))


class _Runs(NamedTuple):
    runs: int
    bounds: Longs  # [runs, 2] addresses
    zero: int  # unknown to the compiler, which would drop the write


def _each_run(a: _Runs, threads: int) -> int:
    return a.runs


def _touch(a: _Runs, item: int, scratch: Bytes) -> None:
    for address in range(a.bounds[2 * item] & -_SMALL_PAGE, a.bounds[2 * item + 1], _SMALL_PAGE):
        atomic_add(pointer_to(address, int64), a.zero)  # keeps what a page copy has written


_TOUCH = Kernel(_each_run, _touch)
