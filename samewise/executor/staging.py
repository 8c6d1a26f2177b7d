"""Fixed buffers that carry a step's integers from the host to the device."""

from itertools import accumulate

import torch

_ALIGNMENT = 16  # int32s: a cache line, and enough for any vector load


class Staging:
    """Named int32 fields that are filled on the host and reach the device in one copy."""

    def __init__(self, device: torch.device, **sizes: int) -> None:
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes.values()]
        *starts, total = accumulate(padded, initial=0)
        # Left uninitialized, so that room which is never used costs no memory.
        self._host = torch.empty(total, dtype=torch.int32)
        self._device = self._host.to(device)
        places = {name: slice(at, at + sizes[name]) for name, at in zip(sizes, starts, strict=True)}
        self.on_host = {name: self._host[place] for name, place in places.items()}
        self.on_device = {name: self._device[place] for name, place in places.items()}
        self.arrays = {name: tensor.numpy() for name, tensor in self.on_host.items()}
        self.words = self._host.numpy()

    def upload(self, words: int | None = None) -> None:
        """Queue a copy of the first `words`. The host's side may be refilled at once."""
        if self._device is not self._host:
            self._device[:words].copy_(self._host[:words].pin_memory(), non_blocking=True)


class Table(Staging):
    """A single field of varying length."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        super().__init__(device, table=capacity)
        self.capacity = capacity
        self.host, self.device = self.on_host["table"], self.on_device["table"]
        self._bytes = self.words.data.cast("B")

    def write(self, data: bytes) -> None:
        if data:
            self._bytes[: len(data)] = data
            self.upload(len(data) // 4)
