"""A step as tensors. They keep their addresses, so that a recorded program can be replayed.

T rows and S sequences are capacities; the live counts are in `Batch.rows` and `Batch.sequences`.
Integer tensors are int32 unless marked. Entries past the live counts are padding: such a row has
token 0, position 0 and a slot in the null page, and such a sequence has no rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class PageMap:
    """Where one pool keeps each position."""

    pages: Tensor  # sequence s owns pages[Batch.page_starts[s]:], one for each page of positions
    slots: Tensor  # [T] page * page_size + offset, of each new row


@dataclass(frozen=True)
class StateSpans:
    """The rows that each sequence's state runs over, and where it is read and written.

    A sequence may write the slot that it read. Output rows outside every span are undefined.
    """

    sequences: Tensor  # [1] live count
    starts: Tensor  # [S] first row
    counts: Tensor  # [S] number of rows
    sources: Tensor  # [S] slot with the state before the first row
    saves: Tensor  # [T] slot that takes the state after this row; the null slot means none


@dataclass(frozen=True)
class Batch:
    rows: Tensor  # [1] live count
    sequences: Tensor  # [1] live count
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    row_starts: Tensor  # [S + 1] sequence s has rows row_starts[s] to row_starts[s + 1]
    lengths: Tensor  # [S] positions in the cache, this step's rows included
    page_starts: Tensor  # [S + 1]
    full: PageMap
    window: PageMap  # for caches declared with a window; pages behind it are the null page
    spans: StateSpans


@dataclass(frozen=True)
class SamplingBatch:
    """The picks of a step, one for each row of logits. See `contracts.plan.Pick`."""

    temperature: Tensor  # [R] float32
    top_k: Tensor  # [R]
    top_p: Tensor  # [R] float32
    min_p: Tensor  # [R] float32
    noise_keys: Tensor  # [R] int64
    positions: Tensor  # [R] of the row, not of the token that it picks
    forced: Tensor  # [R] or -1
    top_logprobs: Tensor  # [R]
    adjustment_starts: Tensor  # [R + 1] into `adjustments`
    adjustments: Tensor  # [A, 3]: token, and the bits of float32 penalty and shift
    mask_rows: Tensor  # [R] into `masks`, or -1
    masks: Tensor  # [R, ceil(V / 32)]


class Sampled(NamedTuple):
    tokens: Tensor  # [R] always a valid id
    logprobs: Tensor  # [R] float32; NaN if the logits hold NaN or +inf, or no token is allowed
    top_tokens: Tensor  # [R, MAX_TOP_LOGPROBS] best first, ties by id; as many as the row asked
    top_logprobs: Tensor  # [R, MAX_TOP_LOGPROBS] float32
