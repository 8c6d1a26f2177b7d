"""The step plan: all that the scheduler tells the executor, and what it hears back."""

from typing import Protocol

from msgspec import Struct

from samewise.contracts.cache import NULL_SLOT, CacheLayout

MAX_TOP_LOGPROBS = 64
MAX_COMMIT_ROWS = 2048  # in a step with `commit_follows`, whose layers all keep their inputs


class Sampler(Struct, frozen=True, array_like=True, gc=False):
    """A request's constant sampling settings. The default is greedy."""

    temperature: float = 0.0  # 0, or at least 1e-5
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0  # 63 well-mixed bits from the seed and the choice index
    top_logprobs: int = 0


class Pick(Struct, array_like=True, gc=False):
    """One row whose logits are needed, to choose the next token or to score a known one."""

    row: int  # within the segment
    sampler: Sampler
    forced: int = -1  # score this token instead of sampling
    # Bias, penalties and bans, as (int32 token, float32 penalty, float32 shift) records with
    # distinct tokens: logit = (logit / penalty if logit > 0 else logit * penalty) + shift.
    adjustments: bytes = b""
    allowed: bytes = b""  # a grammar's int32 words: token t is bit t % 32 of word t // 32


class Segment(Struct, array_like=True, gc=False):
    """One request's share of a step: consecutive tokens from position `start` on."""

    start: int
    tokens: list[int]
    pages: bytes  # int32 page of each page-sized run of positions, from 0 to the last token
    picks: list[Pick]
    window_pages: bytes = b""  # as long as `pages`; the null page where one was released
    carried_from: int = -1  # tokens[0] is a placeholder for this pick of the previous step
    state_source: int = NULL_SLOT  # the state before the first row
    # (row, slot): write the state after that row. Nothing else is written, and one row has at
    # most one slot. A slot that a segment writes is not read by another in the same step.
    state_saves: list[tuple[int, int]] = []


class StepPlan(Struct, array_like=True):
    segments: list[Segment]
    # (source, target) copies that are made before the step runs.
    page_copies: list[tuple[int, int]] = []
    window_page_copies: list[tuple[int, int]] = []
    commit_follows: bool = False  # keep the recurrent layers' inputs for `commit`


class Commit(Struct, array_like=True):
    """Advance a recurrent state over rows of the last step, now that they are accepted."""

    segment: int
    first_row: int
    state_source: int  # the state before `first_row`
    state_saves: list[tuple[int, int]]  # as in Segment; the last one ends the run


class StepResult(Struct):
    """One entry for each pick, in plan order."""

    tokens: list[int]
    logprobs: list[float]  # the model's own; NaN if the row had no token to give
    top_logprobs: dict[int, list[tuple[float, int]]]  # by pick, for those that asked


class StepRunner(Protocol):
    """The executor, as the scheduler sees it. Calls take effect in the order they are made."""

    layout: CacheLayout
    mask_token: int  # of the draft model, if there is one
    block_size: int  # the rows that it was trained on, anchor included; 0 without one

    def launch(self, plan: StepPlan) -> None:
        """Start a step of one segment or more. At most two may be uncollected."""

    def collect(self) -> StepResult:
        """Wait for the oldest uncollected step."""

    def commit(self, commits: list[Commit]) -> None:
        """Follow a step that had `commit_follows`, before any other is launched."""

    def propose(self, plan: StepPlan) -> list[int]:
        """Run a plan on the draft model and wait for its picks.

        A segment is the anchor token and then mask tokens. Its pages must reach its last row.
        """

    def close(self) -> None: ...
