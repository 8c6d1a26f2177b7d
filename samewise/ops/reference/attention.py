"""Attention over a cache laid out as `[pages, page_size, heads, size]`."""

import torch
from torch import Tensor

from samewise.ops.batch import Batch
from samewise.ops.specs import Attention, PagedCache


def store(k: Tensor, v: Tensor | None, cache: PagedCache, batch: Batch) -> None:
    slots = (batch.window if cache.declared.window else batch.full).slots.long()
    for new, storage in ((k, cache.keys), (v, cache.values)):
        if new is not None and storage is not None:
            largest = torch.finfo(storage.dtype).max
            new = new.float().clamp(-largest, largest).to(storage.dtype)
            storage.flatten(0, 1)[slots] = new.reshape(len(slots), *storage.shape[2:])


def paged_attention(q: Tensor, cache: PagedCache, batch: Batch, spec: Attention) -> Tensor:
    declared, page_size = cache.declared, cache.page_size
    pages = (batch.window if declared.window else batch.full).pages.long()
    out = q.new_zeros(len(q), spec.heads * declared.value_size, dtype=torch.float32)
    for sequence in range(int(batch.sequences)):
        rows = slice(*batch.row_starts[sequence : sequence + 2].tolist())
        length = int(batch.lengths[sequence])
        start = length - (rows.stop - rows.start)
        oldest = max(0, start - spec.window + 1) if spec.window else 0
        seen = torch.arange(oldest, length, device=q.device)
        where = pages[batch.page_starts[sequence] + seen // page_size], seen % page_size
        keys = cache.keys[where].float()
        if cache.values is None:
            values = keys[..., -declared.value_size :]
        else:
            values = cache.values[where].float()
        visible = visibility(batch.positions[rows, None] - seen, spec)
        out[rows] = attend(q[rows], keys, values, visible, spec)
    return out


def visibility(distance: Tensor, spec: Attention) -> Tensor:
    """Which keys a query sees, from query position minus key position."""
    visible = distance >= 0 if spec.causal else torch.ones_like(distance, dtype=torch.bool)
    return visible & (distance.abs() < spec.window) if spec.window else visible


def attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spec: Attention) -> Tensor:
    """q `[T, heads * size]` over keys and values `[L, kv heads, size]`; `visible` is `[T, L]`."""
    _, kv_heads, size = keys.shape
    grouped = q.float().unflatten(1, (kv_heads, -1, size))
    scores = torch.einsum("thgd,lhd->hgtl", grouped, keys) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if spec.sinks is not None:
        sinks = spec.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([scores, sinks], dim=3)
    shares = scores.softmax(3)[..., : len(keys)]
    return torch.einsum("hgtl,lhd->thgd", shares, values).flatten(1)
