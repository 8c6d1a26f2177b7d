"""Divide one memory budget among the pools that the layers declared, and allocate them."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from samewise.args import ServerArgs
from samewise.contracts.cache import (
    NULL_SLOT,
    CacheDeclaration,
    CacheLayout,
    StateCache,
    TokenCache,
)
from samewise.contracts.errors import ConfigError
from samewise.contracts.plan import StepPlan
from samewise.ops.base import Ops
from samewise.ops.specs import PagedCache

_STATE_SHARE = 0.5  # of the budget, at most
_RESUME_POINTS = 8  # states or windows for each running request: its own, and cached ones
_MAX_TOKENS = 1 << 23  # past this, bookkeeping costs more than the cache is likely to save


def plan_layout(
    caches: Sequence[CacheDeclaration], kv_itemsize: int, budget: int, args: ServerArgs
) -> CacheLayout:
    page_size, requests = args.page_size, args.max_running_requests
    paged = [cache for cache in caches if isinstance(cache, TokenCache)]
    element = page_size * kv_itemsize
    page_bytes = element * sum(c.elements_per_token for c in paged if not c.window)
    window_page_bytes = element * sum(c.elements_per_token for c in paged if c.window)
    slot_bytes = 4 * sum(prod(c.shape) for c in caches if isinstance(c, StateCache))

    slots = 0
    if slot_bytes:
        affordable = max(1, int(budget * _STATE_SHARE) // slot_bytes - 1)
        slots = args.max_mamba_cache_size or min(affordable, _RESUME_POINTS * max(requests, 4))
    left = budget - (slots + 1) * slot_bytes - page_bytes - window_page_bytes

    window = max((cache.window or 0 for cache in paged), default=0)
    useful_window_tokens = _RESUME_POINTS * requests * (window + 2 * page_size)
    useful_window_pages = (useful_window_tokens + args.chunked_prefill_size) // page_size
    useful_tokens = min(_MAX_TOKENS, max(requests, 16) * args.context_length)
    wanted = -(-(args.max_total_tokens or useful_tokens) // page_size)

    # Both page pools grow together, until the window layers have all that they can use.
    pages = min(wanted, left // max(1, page_bytes + window_page_bytes))
    window_pages = min(pages, useful_window_pages) if window else 0
    if window_pages == useful_window_pages:
        pages = min(wanted, (left - window_pages * window_page_bytes) // max(1, page_bytes))

    if pages < 1:
        raise ConfigError(
            f"Too little memory for a cache: {max(budget, 0) / 2**30:.2f} GiB is left beside the "
            f"weights{f', and {slots} state slots do not fit' if slots else ''}. Raise "
            "--mem-fraction-static, or use --quantization or a smaller model."
        )
    if args.max_total_tokens and pages < wanted:
        raise ConfigError(
            f"--max-total-tokens {args.max_total_tokens} does not fit in memory, which holds "
            f"{pages * page_size}. Lower it, or raise --mem-fraction-static."
        )
    return CacheLayout(page_size, pages, window, window_pages, slots)


class Pools:
    """The storage behind a layout. On a CPU, a page takes up memory once it is first written."""

    def __init__(self, caches: Sequence[CacheDeclaration], layout: CacheLayout, ops: Ops) -> None:
        self.storage: list[PagedCache | Tensor] = []
        self._pages: list[Tensor] = []
        self._window_pages: list[Tensor] = []
        for declared in caches:
            if isinstance(declared, StateCache):
                shape = (layout.state_slots + 1, *declared.shape)
                states = torch.empty(shape, dtype=torch.float32, device=ops.settings.device)
                states[NULL_SLOT] = 0
                self.storage.append(states)
            else:
                pages = layout.window_pages if declared.window else layout.pages
                cache = ops.new_cache(declared, pages + 1, layout.page_size)
                pool = self._window_pages if declared.window else self._pages
                pool += [part for part in (cache.keys, cache.values) if part is not None]
                self.storage.append(cache)

    def copy(self, plan: StepPlan) -> None:
        for tensors, copies in (
            (self._pages, plan.page_copies),
            (self._window_pages, plan.window_page_copies),
        ):
            for source, target in copies if tensors else ():
                torch._foreach_copy_([t[target] for t in tensors], [t[source] for t in tensors])
