"""What the executor needs from a model, and what it gives a forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from samewise.contracts.cache import CacheDeclaration
from samewise.ops.batch import Batch, StateSpans


@dataclass
class Step:
    batch: Batch
    storage: Sequence[Any]  # a PagedCache or a state tensor for each of the model's `caches`
    recurrences: list[Callable[[StateSpans], Tensor]] | None = None

    def recur(self, op: Callable[[StateSpans], Tensor]) -> Tensor:
        """Run a stateful op, and keep it if a commit will run it again over the accepted rows."""
        if self.recurrences is not None:
            self.recurrences.append(op)
        return op(self.batch.spans)


class Model(Protocol):
    caches: list[CacheDeclaration]  # this rank's share
    vocab_size: int
    hidden_size: int

    def embed(self, tokens: Tensor) -> Tensor: ...

    def forward(self, step: Step, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The normalized last hidden states, and the residual stream after each layer in `taps`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[rows, vocab_size]`."""
