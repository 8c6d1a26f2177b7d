"""What the kernels with a state share: a work item is one part of one sequence's state."""

from typing import NamedTuple

from torch import Tensor

from samewise.ops.batch import StateSpans
from samewise.ops.cpu.arguments import Floats, Ints


class Spans(NamedTuple):
    """The first field of such a kernel's arguments: `StateSpans`, and the pool of slots."""

    sequences: Ints
    starts: Ints
    counts: Ints
    sources: Ints
    saves: Ints
    states: Floats
    slot_size: int
    parts: int


def split_states(states: Tensor, spans: StateSpans, parts: int) -> Spans:
    tables = spans.sequences, spans.starts, spans.counts, spans.sources, spans.saves
    return Spans(*tables, states, states.stride(0), parts)


def plan_spans(spans: Spans, threads: int) -> int:
    return spans.sequences[0] * spans.parts
