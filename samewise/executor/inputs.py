"""Segments of a step plan, written into the tensors that a recorded forward pass reads."""

from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from samewise.contracts.plan import Segment
from samewise.executor.staging import Staging, Table
from samewise.ops.batch import Batch, PageMap, StateSpans

# First row, number of rows, source slot, and the (row, slot) saves counted from the first row.
Span = tuple[int, int, int, Iterable[tuple[int, int]]]


class SpanInputs:
    def __init__(self, device: torch.device, rows: int, sequences: int) -> None:
        self._staging = Staging(
            device, sequences=1, starts=sequences, counts=sequences, sources=sequences, saves=rows
        )
        self.spans = StateSpans(**self._staging.on_device)
        self.host = StateSpans(**self._staging.on_host)
        self.fill([])

    def fill(self, spans: list[Span]) -> None:
        fields = self._staging.arrays
        self._staging.words.fill(0)
        fields["sequences"][0] = len(spans)
        for index, (start, count, source, saves) in enumerate(spans):
            fields["starts"][index] = start
            fields["counts"][index] = count
            fields["sources"][index] = source
            for row, slot in saves:
                fields["saves"][start + row] = slot
        self._staging.upload()


class PageTables:
    """Room for the page lists of a step. Every bucket shares it."""

    def __init__(self, device: torch.device, capacity: int, page_size: int) -> None:
        self.page_size = page_size
        self.full = Table(device, capacity)
        self.window = Table(device, capacity)


class BatchInputs:
    """The batch of one bucket. It holds only padding until it is first filled."""

    def __init__(self, device: torch.device, rows: int, sequences: int, tables: PageTables) -> None:
        self._tables = tables
        self._states = SpanInputs(device, rows, sequences)
        self._staging = Staging(
            device,
            **dict.fromkeys(("rows", "sequences"), 1),
            **dict.fromkeys(("tokens", "positions", "full_slots", "window_slots"), rows),
            **dict.fromkeys(("row_starts", "page_starts"), sequences + 1),
            **dict.fromkeys(("lengths", "carried_rows", "carried_picks"), sequences),
        )
        self._staging.words.fill(0)
        self._staging.upload()
        full, window, states = tables.full, tables.window, self._states
        self.batch = _batch(self._staging.on_device, full.device, window.device, states.spans)
        self.host = _batch(self._staging.on_host, full.host, window.host, states.host)

    def fill(self, segments: list[Segment], previous_picks: Tensor | None) -> list[int]:
        """Write the segments, and return the first row of each."""
        fields, sequences = self._staging.arrays, len(segments)
        counts = [len(segment.tokens) for segment in segments]
        *row_starts, rows = accumulate(counts, initial=0)
        *page_starts, pages = accumulate((len(s.pages) // 4 for s in segments), initial=0)
        positions = [range(s.start, s.start + len(s.tokens)) for s in segments]

        self._staging.words.fill(0)
        fields["rows"][0], fields["sequences"][0] = rows, sequences
        fields["tokens"][:rows] = list(chain.from_iterable(s.tokens for s in segments))
        fields["positions"][:rows] = list(chain.from_iterable(positions))
        fields["lengths"][:sequences] = [run.stop for run in positions]
        fields["row_starts"][:sequences], fields["row_starts"][sequences:] = row_starts, rows
        fields["page_starts"][:sequences], fields["page_starts"][sequences:] = page_starts, pages

        # Each row's slot: where in the pool its key and value go.
        page_size = self._tables.page_size
        page_numbers, offsets = np.divmod(fields["positions"][:rows], page_size)
        page_numbers += fields["page_starts"][:sequences].repeat(counts)
        for table, slots, page_lists in (
            (self._tables.full, "full_slots", [s.pages for s in segments]),
            (self._tables.window, "window_slots", [s.window_pages for s in segments]),
        ):
            if page_lists[0]:
                table.write(b"".join(page_lists))
                fields[slots][:rows] = table.words[page_numbers] * page_size + offsets

        # A token that the host has not seen yet is copied from the last step's picks.
        carried = [i for i, segment in enumerate(segments) if segment.carried_from >= 0]
        if carried:
            fields["carried_rows"][: len(carried)] = [row_starts[i] for i in carried]
            fields["carried_picks"][: len(carried)] = [segments[i].carried_from for i in carried]
        self._staging.upload()
        if carried:
            assert previous_picks is not None
            on_device = self._staging.on_device
            tokens = previous_picks.index_select(0, on_device["carried_picks"][: len(carried)])
            self.batch.tokens[on_device["carried_rows"][: len(carried)]] = tokens
        return row_starts

    def fill_states(self, segments: list[Segment], row_starts: list[int]) -> None:
        self._states.fill(
            [
                (start, len(segment.tokens), segment.state_source, segment.state_saves)
                for segment, start in zip(segments, row_starts, strict=True)
            ]
        )


def _batch(fields: dict[str, Tensor], full: Tensor, window: Tensor, spans: StateSpans) -> Batch:
    return Batch(
        **{name: fields[name] for name in fields.keys() & Batch.__annotations__},
        full=PageMap(full, fields["full_slots"]),
        window=PageMap(window, fields["window_slots"]),
        spans=spans,
    )
