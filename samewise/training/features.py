"""What a draft learns from: the frozen target's hidden states, embedding and head."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from samewise.args import Context
from samewise.training.reader import Reader

_ROWS_AT_ONCE = 256


class Target:
    """Runs on the serving back end, so a draft trains on the features that it will be given."""

    def __init__(self, context: Context, taps: Sequence[int], max_tokens: int) -> None:
        self._reader = Reader(context, max_tokens, taps)
        self._model, self.device = self._reader.model, self._reader.device
        self._kept: dict[int, Tensor] = {}
        # In a container, psutil sees the whole host's memory.
        allowed = context.platform.memory - psutil.Process().memory_info().rss
        self._room = min(psutil.virtual_memory().available, allowed) // 3

    def features(self, key: int, tokens: list[int]) -> Tensor:
        """`[tokens, taps * hidden]`, remembered under `key` while there is memory to spare."""
        if key in self._kept:
            return self._kept[key].to(self.device)
        features = self._reader.read(tokens).to(torch.bfloat16, copy=True)
        if features.nbytes <= self._room:
            self._room -= features.nbytes
            self._kept[key] = features.cpu()
        return features

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed(tokens.int()).float()

    def head(self) -> Tensor:
        """`[vocabulary, hidden]`, read out through the model, however it is packed or scaled."""
        basis = torch.eye(self._model.hidden_size, device=self.device)
        dtype = self._model.embed(basis.new_zeros(1, dtype=torch.int32)).dtype
        columns = [
            self._model.logits(rows).bfloat16() for rows in basis.to(dtype).split(_ROWS_AT_ONCE)
        ]
        return torch.cat(columns).T.contiguous()
