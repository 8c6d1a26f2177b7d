"""This process's place among the tensor-parallel ranks, and their collectives."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from samewise.ops.mailbox import Mailbox


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    ordered: bool = True  # add partial sums in rank order
    mailbox: Mailbox | None = None

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        if not (self.ordered or self.mailbox):
            distributed.all_reduce(out.copy_(x))
            return
        # A library's all-reduce picks its order of addition by message size, which changes bits.
        first, *others = self._exchange(x)
        total = first.float()
        for part in others:
            total += part
        out.copy_(total)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        torch.cat(self._exchange(x), dim=1, out=out)

    def least(self, value: int) -> int:
        """The smallest of the values that the ranks offer."""
        offer = torch.tensor([value])
        if self.size > 1:
            distributed.all_reduce(offer, distributed.ReduceOp.MIN)
        return int(offer)

    def _exchange(self, x: Tensor) -> list[Tensor]:
        parts = x.new_empty(self.size, *x.shape)
        if self.mailbox:
            self.mailbox.exchange(x.contiguous(), parts)
        else:
            distributed.all_gather(list(parts), x.contiguous())
        return list(parts)
