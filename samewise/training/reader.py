"""A model that reads one whole text at a time, with no scheduler, on the kernels that serve it."""

from array import array
from collections.abc import Sequence

from torch import Tensor

from samewise.args import Context
from samewise.contracts.cache import CacheLayout
from samewise.contracts.plan import Segment
from samewise.executor.forward import Forward
from samewise.executor.inputs import PageTables
from samewise.executor.pools import Pools
from samewise.executor.start import open_ops
from samewise.models import load_model
from samewise.models.base import Step


class Reader:
    def __init__(self, context: Context, max_tokens: int, taps: Sequence[int] = ()) -> None:
        ops, page_size = open_ops(context), context.args.page_size
        self.device = ops.settings.device
        self.model = model = load_model(context, ops)

        def network(step: Step) -> Tensor:
            hidden, tapped = model.forward(step, taps)
            return ops.concat(tapped) if taps else hidden

        pages = -(-max_tokens // page_size)
        self._pages = array("i", range(1, pages + 1)).tobytes()
        pools = Pools(model.caches, CacheLayout(page_size, pages, window_pages=pages), ops)
        tables = PageTables(self.device, pages, page_size)
        self._forward = Forward(network, pools.storage, ops, tables, max_sequences=1)

    def read(self, tokens: list[int]) -> Tensor:
        """Each token's last hidden state, or its taps side by side. The next call overwrites it."""
        rows, _ = self._forward.run([Segment(0, tokens, self._pages, [], window_pages=self._pages)])
        return rows[: len(tokens)]
