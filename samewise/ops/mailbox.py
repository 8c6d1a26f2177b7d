"""An exchange through shared memory, for CPU ranks on one machine.

Gloo hands each message between several threads, which takes a millisecond when every core is busy
with a rank, and a step has two exchanges a layer.
"""

import mmap
import os
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import DistError

_LINE = 64
_SLOT_BYTES = 1 << 20
_SPIN_SECONDS = 0.005


class Mailbox:
    """A rank writes its slot, then its turn number. x86 shows others the two in that order."""

    def __init__(self, path: Path, rank: int, size: int, timeout: float) -> None:
        self._rank, self._timeout, self._turn = rank, timeout, 0
        self.peer_lost = False
        header = size * _LINE
        with path.open("a+b") as file:
            file.truncate(header + 2 * size * _SLOT_BYTES)
            shared = memoryview(mmap.mmap(file.fileno(), 0))
        self._turns = shared[:header].cast("q")[:: _LINE // 8]
        # No rank gets more than one turn ahead, so two sets of slots are enough.
        self._slots = torch.frombuffer(shared[header:], dtype=torch.uint8).view(2, size, -1)

    def exchange(self, x: Tensor, parts: Tensor) -> None:
        """Fill `parts[rank]` with each rank's `x`."""
        own, everyone = x.view(-1).view(torch.uint8), parts.flatten(1).view(torch.uint8)
        for start in range(0, len(own), _SLOT_BYTES):
            piece = own[start : start + _SLOT_BYTES]
            self._turn += 1
            slots = self._slots[self._turn % 2, :, : len(piece)]
            slots[self._rank] = piece
            self._turns[self._rank] = self._turn
            self._wait_for_all()
            everyone[:, start : start + _SLOT_BYTES] = slots

    def _wait_for_all(self) -> None:
        began = time.monotonic()
        while min(self._turns) < self._turn:
            waited = time.monotonic() - began
            if self.peer_lost or waited > self._timeout:
                raise DistError(f"rank {self._rank} waited in vain for the others")
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_SPIN_SECONDS / 20)
