"""The reference ops, with attention for many blocks at once in place of a paged cache."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samewise.ops.base import OpsSettings
from samewise.ops.reference import ReferenceOps
from samewise.ops.reference.attention import visibility
from samewise.ops.specs import Attention, PagedCache
from samewise.ops.weights import Weight


@dataclass(frozen=True)
class Blocks:
    """Stands in for a `Batch`. Rows run text by text, and within a text block by block."""

    positions: Tensor
    lengths: list[int]  # of each text's context
    anchors: list[Tensor]  # for each text, the position of each row's anchor


class TrainingOps(ReferenceOps):
    """Weights stay in float32, and products run in `compute`."""

    def __init__(self, device: torch.device, compute: torch.dtype) -> None:
        super().__init__(OpsSettings(device, torch.float32, torch.float32))
        self.compute = compute
        self._written: dict[PagedCache, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def product(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.linear(x.to(self.compute), weight.values.to(self.compute))

    def store(self, k: Tensor, v: Any, cache: PagedCache, batch: Any) -> None:  # type: ignore[override]
        self._written[cache].append((k.to(self.compute), v.reshape(k.shape).to(self.compute)))

    def attention(self, q: Tensor, cache: PagedCache, batch: Any, spec: Attention) -> Tensor:  # type: ignore[override]
        """A block sees itself and the context before its anchor, but no other block."""
        rows = [len(anchors) for anchors in batch.anchors]
        context, block = self._written.pop(cache)
        texts = zip(
            q.to(self.compute).unflatten(1, (spec.heads, -1)).split(rows),
            *(part.split(batch.lengths) for part in context),
            *(part.split(rows) for part in block),
            batch.positions.split(rows),
            batch.anchors,
            strict=True,
        )
        outputs = []
        for queries, context_keys, context_values, keys, values, positions, anchors in texts:
            earlier = torch.arange(len(context_keys), device=q.device)
            own = torch.cat([earlier < anchors[:, None], anchors == anchors[:, None]], dim=1)
            visible = own & visibility(positions[:, None] - torch.cat([earlier, positions]), spec)
            operands = queries, torch.cat([context_keys, keys]), torch.cat([context_values, values])
            by_head = (operand.transpose(0, 1) for operand in operands)
            outputs.append(_attend(visible, spec.scale, *by_head).transpose(0, 1))
        return torch.cat(outputs).flatten(1)


def _attend(visible: Tensor, scale: float, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if q.is_cuda or len(q) != len(keys):
        return functional.scaled_dot_product_attention(
            q[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )[0]
    # On a CPU, plain products are several times faster than the fused backward pass.
    hidden = q.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)
    return (q @ keys.mT).mul_(scale).add_(hidden).softmax(2) @ values
