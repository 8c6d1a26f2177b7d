"""Shares out a step's attention among programs. The bits do not depend on what it decides.

A query's keys are summed in spans at fixed positions, which are then merged in order. One program
may do all of that; or, where a long sequence would leave the GPU idle, each span gets its own
program and a second kernel merges them. Span s has s + 1 runs of `SPAN` keys, so that short
contexts have enough spans and long ones not too many.
"""

from typing import NamedTuple

import numpy as np
import torch

from samewise.ops.batch import Batch
from samewise.ops.triton.launch import gpu

SPAN = 64
TASK_FIELDS = 9
MERGE_FIELDS = 3
_MERGED_ROWS = 128  # the most rows of a step whose spans run apart
_PARTIAL_BYTES = 1 << 26
_FEW_QUERIES = 64


class Geometry(NamedTuple):
    """All that a plan depends on. Layers that agree in it share one."""

    heads: int
    kv_heads: int
    value_size: int
    window: int | None
    causal: bool
    few: int  # queries in the tile of a sequence with few new rows
    many: int


class Plan:
    """Tables on the device, which each step refills. Their unused entries are zero.

    A query is one head of one row, and a sequence numbers those that share a KV head row by row.
    A task is (first query, end query, sequence's first row, its position, its page list, first
    key, end key, partial, spans). With spans > 0, row i of the sequence leaves its result at
    partial + i * spans. A merge is (row, first partial, spans).
    """

    def __init__(self, geometry: Geometry, batch: Batch) -> None:
        self._geometry, self._group = geometry, geometry.heads // geometry.kv_heads
        rows, sequences = len(batch.tokens), len(batch.lengths)
        queries = rows * self._group
        self._two_tiles = geometry.few != geometry.many and queries > 2 * _FEW_QUERIES
        self._spare_tasks = max(64, 4 * gpu().processors // geometry.kv_heads)
        self._merged_rows = min(rows, _MERGED_ROWS)
        fitting = _PARTIAL_BYTES // (4 * geometry.heads * geometry.value_size)
        self.partials = min(fitting, 128 * self._merged_rows)

        few_queries = min(queries, sequences * _FEW_QUERIES) if self._two_tiles else queries
        few = few_queries // geometry.few + sequences + self._spare_tasks
        many = queries // geometry.many + min(sequences, queries // _FEW_QUERIES)
        many = many + self._spare_tasks if self._two_tiles else 0
        sizes = [few * TASK_FIELDS, many * TASK_FIELDS, self._merged_rows * MERGE_FIELDS]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device = self._host.to(batch.tokens.device)
        self.few, self.many, self.merges = self._device.split(sizes)
        self._arrays = [part.numpy() for part in self._host.split(sizes)]

    def fill(self, host: Batch) -> None:
        self._host.zero_()
        if count := int(host.sequences):
            self._share_out(
                host.row_starts.numpy()[: count + 1],
                host.lengths.numpy()[:count],
                host.page_starts.numpy()[:count],
            )
        if self._device is not self._host:
            self._device.copy_(self._host.pin_memory(), non_blocking=True)

    def _share_out(self, row_starts: np.ndarray, lengths: np.ndarray, pages: np.ndarray) -> None:
        geometry, group = self._geometry, self._group
        rows = row_starts[1:] - row_starts[:-1]
        starts, queries = lengths - rows, rows * group
        large = (queries > _FEW_QUERIES) & self._two_tiles
        heights = np.where(large, geometry.many, geometry.few)
        tiles = -(-queries // heights)
        oldest = self._oldest_key(starts)
        first_span = _span_at(oldest)
        spans = _span_at(np.maximum(lengths - 1, 0)) - first_span + 1
        spans *= self._run_apart(lengths - oldest, rows, tiles, spans)
        partials = (rows * spans).cumsum() - rows * spans

        s, index = expand(tiles * np.maximum(spans, 1))
        span, tile = np.divmod(index, tiles[s])
        first = tile * heights[s]
        end = np.minimum(first + heights[s], queries[s])
        low = self._oldest_key(starts[s] + first // group)
        high = starts[s] + (end - 1) // group + 1 if geometry.causal else lengths[s]
        apart, number = spans[s] > 0, first_span[s] + span
        low = np.maximum(low, _span_start(number) * apart)
        high = np.where(apart, np.minimum(high, _span_start(number + 1)), high)
        fields = first, end, row_starts[s], starts[s], pages[s], low, high, partials[s] + span
        longest_first = (low - high).argsort()
        tasks, is_large = np.array([*fields, spans[s]]).T[longest_first], large[s[longest_first]]

        s, row = expand(rows * (spans > 0))
        merges = np.array([row_starts[s] + row, partials[s] + row * spans[s], spans[s]]).T
        tables = tasks[~is_large], tasks[is_large], merges
        for array, table in zip(self._arrays, tables, strict=True):
            array[: table.size] = table.ravel()

    def _oldest_key(self, positions: np.ndarray) -> np.ndarray:
        window = self._geometry.window
        return np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)

    def _run_apart(
        self, keys: np.ndarray, rows: np.ndarray, tiles: np.ndarray, spans: np.ndarray
    ) -> np.ndarray:
        """The sequences whose programs would finish last, for as long as there is room."""
        work = keys @ tiles.astype(np.int64) * self._geometry.kv_heads
        wanted = (keys > work // (2 * gpu().processors)) & (spans > 1) & (rows <= self._merged_rows)
        if wanted.any():
            order = (-keys).argsort()
            needs = (np.array([tiles * (spans - 1), rows * spans, rows]) * wanted)[:, order]
            room = [[self._spare_tasks], [self.partials], [self._merged_rows]]
            wanted[order] &= (needs.cumsum(1) <= room).all(0)
        return wanted


def _span_at(position: np.ndarray) -> np.ndarray:
    return (np.sqrt(position // SPAN * 8 + 5).astype(np.int32) - 1) // 2


def _span_start(span: np.ndarray) -> np.ndarray:
    return span * (span + 1) * (SPAN // 2)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each i, counts[i] times over, and beside it 0 to counts[i] - 1."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
