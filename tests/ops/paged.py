"""Sequences on shuffled pages, for tests of attention."""

from itertools import accumulate

import torch

from samewise.ops import create_ops
from samewise.ops.batch import Batch, PageMap
from tests.ops.oracle import activation


class Sequences:
    """Random keys, values and queries for every position, in a cache that is otherwise NaN."""

    def __init__(self, ops, declared, spec, lengths, page_size=16):
        self.ops, self.declared, self.spec, self.lengths = ops, declared, spec, lengths
        self.page_size = page_size
        generator = torch.Generator().manual_seed(0)
        counts = [-(-length // page_size) for length in lengths]
        self.pages = (torch.randperm(sum(counts), generator=generator) + 1).split(counts)

        generator.manual_seed(0)  # the same values at any page size

        def random(channels):
            values = torch.randn(sum(lengths), channels, generator=generator)
            return activation(ops, values)

        self.q = random(spec.heads * declared.key_size)
        k = random(declared.heads * declared.key_size)
        v = None if declared.value_in_key else random(declared.heads * declared.value_size)
        self.reference = create_ops("reference", ops.settings)
        self.caches = {}
        batch, _ = self.batch([(s, 0, length) for s, length in enumerate(lengths)])
        for owner in (ops, self.reference):
            cache = self.caches[owner] = owner.new_cache(declared, sum(counts) + 1, page_size)
            for storage in (cache.keys, cache.values):
                if storage is not None:
                    storage.view(torch.uint8).fill_(255)
            owner.rotate_and_cache(None, k, v, None, cache, batch)

    def batch(self, step, capacity=None):
        """On the device and on the host. `step` lists (sequence, first position, end)."""
        page_size = self.page_size
        positions = torch.cat([torch.arange(start, end) for _, start, end in step])
        owners = [self.pages[s][torch.arange(start, end) // page_size] for s, start, end in step]
        tables = [self.pages[s][: -(-end // page_size)].clone() for s, _, end in step]
        if self.declared.window:
            for table, (_, start, _) in zip(tables, step, strict=True):
                table[: max(0, start - self.declared.window + 1) // page_size] = 0
        rows = capacity or len(positions)
        sequences = min(rows, len(self.lengths))
        row_starts = [0, *accumulate(end - start for _, start, end in step)]
        page_starts = [0, *accumulate(map(len, tables))]

        def on(device):
            def field(values, size=None, filler=0):
                out = torch.full((size or len(values),), filler, dtype=torch.int32)
                out[: len(values)] = torch.as_tensor(values)
                return out.to(device)

            slots = field(torch.cat(owners) * page_size + positions % page_size, rows)
            pages = PageMap(field(torch.cat(tables)), slots)
            return Batch(
                field([len(positions)]), field([len(step)]),
                field([], rows), field(positions, rows),
                field(row_starts, sequences + 1, row_starts[-1]),
                field([end for *_, end in step], sequences),
                field(page_starts, sequences + 1, page_starts[-1]), pages, pages, None,
            )  # fmt: skip

        return on(self.ops.settings.device), on("cpu")

    def queries(self, step, capacity=None):
        offsets = [0, *accumulate(self.lengths)]
        q = torch.cat([self.q[offsets[s] + start : offsets[s] + end] for s, start, end in step])
        return torch.cat([q, q.new_zeros((capacity or len(q)) - len(q), q.shape[1])])

    def attend(self, step, capacity=None, ops=None):
        """Each entry's rows."""
        ops, (batch, host) = ops or self.ops, self.batch(step, capacity)
        ops.begin_step(batch, host)
        out = ops.attention(self.queries(step, capacity), self.caches[ops], batch, self.spec)
        return out[: int(host.rows)].split([end - start for _, start, end in step])

    def assert_right(self, step, capacity=None):
        got, wanted = self.attend(step, capacity), self.attend(step, ops=self.reference)
        tolerance = max(2 * torch.finfo(self.ops.settings.dtype).eps, 1e-5)
        torch.testing.assert_close(
            torch.cat(got).float(), torch.cat(wanted), rtol=tolerance, atol=tolerance
        )
        return got
