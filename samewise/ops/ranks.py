"""This process's place among the tensor-parallel ranks, and their collectives."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        # A library's all-reduce picks its order of addition by message size, which changes bits.
        first, *others = self._exchange(x)
        total = first.float()
        for part in others:
            total += part
        out.copy_(total)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        torch.cat(self._exchange(x), dim=1, out=out)

    def _exchange(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        distributed.all_gather(parts, x.contiguous())
        return parts
