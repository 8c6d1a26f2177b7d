"""A step's sequences as FlashInfer's compressed rows, worked out on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.batch import Batch
from samewise.ops.triton.attention_plan import expand


@dataclass(frozen=True)
class Tables:
    """Sequence s has `rows[s]` queries, and `lengths[s]` keys on `pages[firsts[s]:]`."""

    page_size: int
    rows: np.ndarray
    lengths: np.ndarray
    firsts: np.ndarray
    pages: np.ndarray

    @classmethod
    def of(cls, host: Batch, declared: TokenCache, page_size: int) -> "Tables":
        count = int(host.sequences)
        if count == 0:
            # A graph's first plan fixes the most rows that it can serve, so padding claims all.
            rows = np.array([len(host.tokens)])
            return cls(page_size, rows, rows, np.array([0]), np.zeros(len(host.tokens), np.int32))
        return cls(
            page_size,
            np.diff(host.row_starts.numpy()[: count + 1]),
            host.lengths.numpy()[:count],
            host.page_starts.numpy()[:count],
            (host.window if declared.window else host.full).pages.numpy(),
        )

    @property
    def cached_pages(self) -> np.ndarray:
        return (self.lengths - self.rows) // self.page_size

    def without_pages(self, counts: np.ndarray | int) -> "Tables":
        """Causality counts from a sequence's end, so its first pages can be left out."""
        lengths = self.lengths - counts * self.page_size
        return Tables(self.page_size, self.rows, lengths, self.firsts + counts, self.pages)

    def within(self, window: int | None) -> "Tables":
        """Pages behind the window are the null page, whose NaN would survive a mask."""
        if window is None:
            return self
        behind = np.maximum(self.lengths - self.rows - window + 1, 0)
        return self.without_pages(behind // self.page_size)

    def tensors(self, device: torch.device, sequences: int | None = None) -> tuple[Tensor, ...]:
        """Row starts, page starts, pages and lengths, with empty sequences up to `sequences`.

        FlashInfer plans from host tensors, except for the pages, which it copies without waiting
        only if they are on the device.
        """
        counts = -(-self.lengths // self.page_size)
        owners, numbers = expand(counts)
        pages = to_device(self.pages[self.firsts[owners] + numbers], device)
        table = np.zeros((3, (sequences or len(counts)) + 1), np.int32)
        table[:, 1 : len(counts) + 1] = self.rows, counts, self.lengths
        table[:2] = table[:2].cumsum(1)
        row_starts, page_starts, lengths = _pinned(table, device)
        return row_starts, page_starts, pages, lengths[1:]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return _pinned(array, device).to(device, non_blocking=True)


def _pinned(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor
