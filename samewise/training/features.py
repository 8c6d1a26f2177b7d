"""What a draft learns from: the frozen target's hidden states, embedding and head."""

from array import array
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from samewise.args import Context
from samewise.contracts.cache import CacheLayout
from samewise.contracts.plan import Segment
from samewise.executor.forward import Forward
from samewise.executor.inputs import PageTables
from samewise.executor.pools import Pools
from samewise.executor.start import open_ops
from samewise.models import load_model

_ROWS_AT_ONCE = 256


class Target:
    """Runs on the serving back end, so a draft trains on the features that it will be given."""

    def __init__(self, context: Context, taps: Sequence[int], max_tokens: int) -> None:
        ops = open_ops(context)
        self.device, page_size = ops.settings.device, context.args.page_size
        self._model = model = load_model(context, ops)
        pages = -(-max_tokens // page_size)
        self._pages = array("i", range(1, pages + 1)).tobytes()
        pools = Pools(model.caches, CacheLayout(page_size, pages, window_pages=pages), ops)
        self._forward = Forward(
            lambda step: ops.concat(model.forward(step, taps)[1]),
            pools.storage,
            ops,
            PageTables(self.device, pages, page_size),
            max_sequences=1,
        )
        self._kept: dict[int, Tensor] = {}
        self._room = psutil.virtual_memory().available // 3

    def features(self, key: int, tokens: list[int]) -> Tensor:
        """`[tokens, taps * hidden]`, remembered under `key` while there is memory to spare."""
        if key in self._kept:
            return self._kept[key].to(self.device)
        segment = Segment(0, tokens, self._pages, [], window_pages=self._pages)
        features = self._forward.run([segment])[0][: len(tokens)].to(torch.bfloat16, copy=True)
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
