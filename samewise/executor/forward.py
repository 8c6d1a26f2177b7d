"""A network's forward pass, recorded once for each bucket of rows and then replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from samewise.contracts.plan import Commit, Segment
from samewise.executor.inputs import BatchInputs, PageTables, Span, SpanInputs
from samewise.models.base import Step
from samewise.ops.base import Ops, Program


class Forward:
    def __init__(
        self,
        network: Callable[[Step], Tensor],
        storage: Sequence[Any],
        ops: Ops,
        tables: PageTables,
        max_sequences: int,
    ) -> None:
        self._network, self._storage, self._ops = network, storage, ops
        self._tables, self._max_sequences = tables, max_sequences
        self._stateful = any(isinstance(kept, Tensor) for kept in storage)
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._last: tuple[_Recording, list[int]] | None = None

    def run(
        self,
        segments: list[Segment],
        previous_picks: Tensor | None = None,
        commit_follows: bool = False,
    ) -> tuple[Tensor, list[int]]:
        """The hidden states, and the first row of each segment."""
        key = self._ops.bucket(sum(len(segment.tokens) for segment in segments)), commit_follows
        if key not in self._recordings:
            self._recordings[key] = self._record(*key)
        recording = self._recordings[key]
        inputs = recording.inputs
        row_starts = inputs.fill(segments, previous_picks)
        if self._stateful:
            inputs.fill_states(segments, row_starts)
        self._last = recording, row_starts
        self._ops.begin_step(inputs.batch, inputs.host)
        return recording.program.run(), row_starts

    def commit(self, commits: list[Commit]) -> None:
        """Run the last step's stateful ops again, over the accepted rows alone."""
        assert self._last is not None
        recording, row_starts = self._last
        if recording.commit is None:
            recording.commit = self._record_commit(recording)
        inputs, program = recording.commit
        inputs.fill([_span(commit, row_starts[commit.segment]) for commit in commits])
        program.run()
        recording.step.recurrences = []  # so that other buckets may reuse their inputs' memory

    def _record(self, rows: int, commit_follows: bool) -> "_Recording":
        sequences = min(rows, self._max_sequences)
        inputs = BatchInputs(self._ops.settings.device, rows, sequences, self._tables)
        step, network = Step(inputs.batch, self._storage), self._network

        def forward() -> Tensor:
            step.recurrences = [] if commit_follows else None
            return network(step)

        self._ops.begin_step(inputs.batch, inputs.host)
        return _Recording(inputs, step, self._ops.record(forward, inputs.batch.rows, "body"))

    def _record_commit(self, recording: "_Recording") -> tuple[SpanInputs, Program[None]]:
        step, batch = recording.step, recording.inputs.batch
        inputs = SpanInputs(self._ops.settings.device, len(batch.tokens), len(batch.lengths))

        def advance() -> None:
            assert step.recurrences is not None
            for op in step.recurrences:
                op(inputs.spans)

        return inputs, self._ops.record(advance, batch.rows, "commit")


@dataclass
class _Recording:
    inputs: BatchInputs
    step: Step
    program: Program[Tensor]
    commit: tuple[SpanInputs, Program[None]] | None = None


def _span(commit: Commit, segment_start: int) -> Span:
    saves = [(row - commit.first_row, slot) for row, slot in commit.state_saves]
    return segment_start + commit.first_row, saves[-1][0] + 1, commit.state_source, saves
