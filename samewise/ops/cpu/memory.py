"""Memory on huge pages, which becomes resident only as it is written."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

LINE = 64
HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 256 << 20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def reserve(size: int) -> memoryview:
    """At least `size` zeroed bytes."""
    region = mmap.mmap(-1, round_up(max(size, 1), HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has the advice, and not every build
        region.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(region)


def reserve_tensor(size: int) -> Tensor:
    return torch.frombuffer(reserve(size), dtype=torch.uint8)[:size]


class Arena:
    """Lays weights end to end, so that a step reads them as one stream."""

    def __init__(self) -> None:
        self._last = self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        fits = size <= len(self._rest)
        self._last = self._rest if fits else reserve_tensor(max(size, _ARENA_CHUNK))
        return self.shrink(size)

    def shrink(self, size: int) -> Tensor:
        """Keep only the first `size` bytes of what was last taken."""
        self._rest = self._last[round_up(size, LINE) :]
        return self._last[:size]
