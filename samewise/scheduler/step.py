"""A step: its plan, and whose picks come back."""

from msgspec import Struct

from samewise.cache import Cache
from samewise.contracts.plan import Segment, StepPlan
from samewise.scheduler.request import Request


class Share(Struct):
    """Where one segment's picks lie among the step's."""

    request: Request
    first_pick: int
    scored: int  # so many of them score the prompt
    draft: list[int] | None  # the others sample, and verify this; None if the prompt goes on


class Step:
    def __init__(self) -> None:
        self.plan = StepPlan([])
        self.prompts: dict[Request, int] = {}  # the rows of each prompt that is being read
        self.drafts: dict[Request, list[int]] = {}
        self.shares: list[Share] = []  # one for each segment
        self.rows = self.picks = 0
        self.blocks = False  # the next step cannot be planned before this one's tokens are known
        self.launched_at = 0.0

    def add(self, cache: Cache, request: Request, rows: int, draft: list[int]) -> None:
        """Compute the request's next reserved rows. Those of a draft are booked once accepted."""
        start, state_source = request.computed, request.state_source
        end = start + rows
        picks = request.scoring_picks(start, end) if request.unscored else []
        scored = len(picks)
        if request.pending:
            tokens, carried_from = [0], request.last_pick
        else:
            tokens, carried_from = request.tokens[start:end] + draft, -1
        samples = end == len(request.tokens) + request.pending
        if samples:
            picks += request.sampling_picks(rows - 1, draft)
            request.pending += 1
            request.last_pick = self.picks + scored
            self.blocks |= request.needs_token
        saves = cache.advance(request, rows)
        pages, window_pages = request.pages.tobytes(), request.window_pages.tobytes()
        self.plan.segments.append(
            Segment(start, tokens, pages, picks, window_pages, carried_from, state_source, saves)
        )
        self.shares.append(Share(request, self.picks, scored, draft if samples else None))
        self.rows += len(tokens)
        self.picks += len(picks)
