"""The Triton back end, with FlashInfer's attention for the layers that it has a kernel for."""

import torch
from torch import Tensor

from samewise.contracts.capabilities import BACKENDS
from samewise.ops.base import OpsSettings
from samewise.ops.batch import Batch
from samewise.ops.flashinfer.wrappers import (
    ChunkedLatentWrapper,
    LatentWrapper,
    LayerKind,
    PagedWrapper,
    Wrapper,
)
from samewise.ops.specs import Attention, PagedCache
from samewise.ops.triton import TritonOps
from samewise.ops.triton.launch import gpu

_WORKSPACE_BYTES = 384 << 20


class FlashInferOps(TritonOps):
    max_graph_rows = 512  # in a graph, FlashInfer's tiles are those for decoding

    def __init__(self, settings: OpsSettings) -> None:
        super().__init__(settings)
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=settings.device)
        self._shared: dict[LayerKind, Wrapper] = {}  # by all steps that run outside a graph

    def attention(self, q: Tensor, cache: PagedCache, batch: Batch, spec: Attention) -> Tensor:
        kind = LayerKind(
            cache.declared, cache.page_size, spec.heads, spec.scale, spec.window, spec.causal,
            spec.soft_cap, self.dtype, self.settings.kv_dtype,
        )  # fmt: skip
        if spec.sinks is not None or not has_kernel(kind):
            return super().attention(q, cache, batch, spec)
        wrapper = self.planner(batch, kind, lambda: self._wrapper(kind, batch))
        return wrapper.run(self.operand(q), cache)

    def _wrapper(self, kind: LayerKind, batch: Batch) -> Wrapper:
        latent = kind.declared.value_in_key
        wrapper_type: type[Wrapper] = LatentWrapper if latent else PagedWrapper
        if self.is_graphed(batch):
            return wrapper_type(kind, self._workspace, batch)
        if kind not in self._shared:
            path = BACKENDS["flashinfer"].mla_prefill(gpu().sm, self.settings.deterministic)
            if latent and path == "chunked":
                wrapper_type = ChunkedLatentWrapper
            self._shared[kind] = wrapper_type(kind, self._workspace)
        return self._shared[kind]


def has_kernel(kind: LayerKind) -> bool:
    sizes = kind.declared.key_size, kind.declared.value_size
    if kind.declared.value_in_key:
        # Its causal bound is wrong where a tile of 64 queries ends in the middle of a row.
        plain = kind.kv_dtype == kind.dtype and not kind.window and not kind.soft_cap
        return sizes == (576, 512) and plain and 64 % kind.heads == 0 and gpu().sm != 75
    one_sided = kind.causal or kind.window is None  # its windows have no right edge
    return sizes in ((64, 64), (128, 128), (256, 256)) and one_sided
