"""FlashInfer's wrappers. Each is planned once a step, and run by every layer of its kind."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.batch import Batch
from samewise.ops.flashinfer.tables import Tables, to_device
from samewise.ops.specs import PagedCache
from samewise.ops.triton.launch import gpu

CHUNK_PAGES = 512  # of a cached latent prefix, where it is attended to in chunks
_MOST_SPLIT_ROWS = 128  # a graph of more rows would need too large a workspace to split its keys


@dataclass(frozen=True)
class LayerKind:
    """All that a plan depends on, apart from the step."""

    declared: TokenCache
    page_size: int
    heads: int
    scale: float
    window: int | None
    causal: bool
    soft_cap: float | None
    dtype: torch.dtype
    kv_dtype: torch.dtype


class Wrapper(ABC):
    """With a `graphed` batch, the plan keeps its addresses and has a sequence for every row."""

    def __init__(self, kind: LayerKind, workspace: Tensor, graphed: Batch | None = None) -> None:
        self.kind, self.workspace = kind, workspace
        self.sequences = len(graphed.tokens) if graphed else None
        self._planned: torch.cuda.Event | None = None
        buffers: list[Tensor | None] = [None] * 4
        if graphed:
            rows = len(graphed.tokens)
            sizes = rows + 1, rows + 1, max(len(graphed.full.pages), rows), rows
            buffers = [workspace.new_zeros(size, dtype=torch.int32) for size in sizes]
        self.library = self._create(buffers)

    def fill(self, host: Batch) -> None:
        self.plan(Tables.of(host, self.kind.declared, self.kind.page_size))

    def plan(self, tables: Tables) -> None:
        if self._planned is not None:
            self._planned.synchronize()  # the last plan must have left the library's pinned buffer
        self.rows, device = int(tables.rows.sum()), self.workspace.device
        self._plan(*tables.within(self.kind.window).tensors(device, self.sequences))
        if device.type == "cuda":
            self._planned = torch.cuda.current_stream().record_event()

    def run(self, q: Tensor, cache: PagedCache) -> Tensor:
        q = q.unflatten(1, (self.kind.heads, -1))
        out = q.new_empty(len(q), self.kind.heads, self.kind.declared.value_size)
        self._run(q[: self.rows], cache, out[: self.rows])
        return out.flatten(1)

    @abstractmethod
    def _create(self, buffers: list[Tensor | None]) -> Any: ...

    @abstractmethod
    def _plan(
        self, starts: Tensor, page_starts: Tensor, pages: Tensor, lengths: Tensor
    ) -> None: ...

    @abstractmethod
    def _run(self, q: Tensor, cache: PagedCache, out: Tensor) -> None: ...


class PagedWrapper(Wrapper):
    """The prefill wrapper, whose kernel is also that of FlashInfer's tensor-core decode."""

    def _create(self, buffers: list[Tensor | None]) -> Any:
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self.workspace, "HND", self.sequences is not None, *buffers, backend="fa2"
        )

    def _plan(self, starts: Tensor, page_starts: Tensor, pages: Tensor, lengths: Tensor) -> None:
        kind = self.kind
        self.library.plan(
            qo_indptr=starts,
            paged_kv_indptr=page_starts,
            paged_kv_indices=pages,
            paged_kv_last_page_len=(lengths - 1) % kind.page_size + 1,
            num_qo_heads=kind.heads,
            num_kv_heads=kind.declared.heads,
            head_dim_qk=kind.declared.key_size,
            page_size=kind.page_size,
            causal=kind.causal,
            sm_scale=kind.scale,
            window_left=(kind.window or 0) - 1,
            logits_soft_cap=kind.soft_cap,
            q_data_type=kind.dtype,
            kv_data_type=kind.kv_dtype,
            max_token_per_sequence=int(starts.diff().max()),  # or the library loops in Python
            disable_split_kv=(self.sequences or 0) > _MOST_SPLIT_ROWS,
        )

    def _run(self, q: Tensor, cache: PagedCache, out: Tensor) -> None:
        assert cache.values is not None
        dtype = self.kind.kv_dtype
        self.library.run(q, (cache.keys.view(dtype), cache.values.view(dtype)), out=out)


class LatentWrapper(Wrapper):
    """Attends to the whole latent cache in one pass."""

    def _create(self, buffers: list[Tensor | None]) -> Any:
        backend = "fa3" if gpu().sm == 90 else "fa2"
        return flashinfer.mla.BatchMLAPagedAttentionWrapper(
            self.workspace, self.sequences is not None, *buffers, backend=backend
        )

    def _plan(self, starts: Tensor, page_starts: Tensor, pages: Tensor, lengths: Tensor) -> None:
        kind, declared = self.kind, self.kind.declared
        self.library.plan(
            qo_indptr=starts,
            kv_indptr=page_starts,
            kv_indices=pages,
            kv_len_arr=lengths,
            num_heads=kind.heads,
            head_dim_ckv=declared.value_size,
            head_dim_kpe=declared.key_size - declared.value_size,
            page_size=kind.page_size,
            causal=kind.causal,
            sm_scale=kind.scale,
            q_data_type=kind.dtype,
            kv_data_type=kind.kv_dtype,
        )

    def _run(self, q: Tensor, cache: PagedCache, out: Tensor) -> None:
        self.library.run(**self.operands(q, cache), out=out)

    def operands(self, q: Tensor, cache: PagedCache) -> dict[str, Tensor]:
        rotary, keys = cache.declared.key_size - cache.declared.value_size, cache.keys[:, 0]
        return {
            "q_nope": q[..., rotary:],
            "q_pe": q[..., :rotary],
            "ckv_cache": keys[..., rotary:],
            "kpe_cache": keys[..., :rotary],
        }


class ChunkedLatentWrapper(LatentWrapper):
    """Attends to each whole chunk of a cached prefix by itself, and merges the softmaxes."""

    def __init__(self, kind: LayerKind, workspace: Tensor) -> None:
        super().__init__(kind, workspace)
        self._chunks: list[LatentWrapper] = []
        self._chunk_rows: list[Tensor] = []  # those of the sequences that have each chunk

    def plan(self, tables: Tables) -> None:
        chunks = tables.cached_pages // CHUNK_PAGES
        super().plan(tables.without_pages(chunks * CHUNK_PAGES))
        self._chunk_rows = []
        for number in range(chunks.max()):
            if number == len(self._chunks):
                self._chunks.append(LatentWrapper(replace(self.kind, causal=False), self.workspace))
            has = chunks > number
            lengths = np.full(has.sum(), CHUNK_PAGES * tables.page_size)
            firsts = tables.firsts[has] + number * CHUNK_PAGES
            chunk = replace(tables, rows=tables.rows[has], lengths=lengths, firsts=firsts)
            self._chunks[number].plan(chunk)
            rows = np.flatnonzero(has.repeat(tables.rows))
            self._chunk_rows.append(to_device(rows, self.workspace.device))

    def _run(self, q: Tensor, cache: PagedCache, out: Tensor) -> None:
        merged, log_mass = self.library.run(**self.operands(q, cache), return_lse=True)
        merged = merged.float()
        for chunk, rows in zip(self._chunks, self._chunk_rows, strict=False):
            part, more = chunk.library.run(**self.operands(q[rows], cache), return_lse=True)
            share = torch.sigmoid((more - log_mass[rows]) * math.log(2))  # the logs are to base 2
            merged[rows] = merged[rows].lerp(part.float(), share[..., None])
            log_mass[rows] = torch.logaddexp2(log_mass[rows], more)
        out.copy_(merged)
