"""Decides on each step who drafts how much, from measured costs and acceptance."""

from collections.abc import Callable

from samewise.args import ServerArgs
from samewise.cache import Cache
from samewise.contracts.plan import StepRunner
from samewise.scheduler.drafters import BlockDrafter, Drafter, NgramDrafter
from samewise.scheduler.request import Request
from samewise.speculative.length import MIN_CHANCE, Recent, Timing, choose_lengths, list_chances

# While drafting does not pay, a short draft now and then shows whether that is still so.
PROBE_LENGTH = 2
PROBE_SHARE = 0.005  # of the time, at most


class Speculation:
    def __init__(self, drafter: Drafter, cache: Cache, max_length: int) -> None:
        """`max_length` bounds the drafts of requests that do not fix their own."""
        self.drafter = drafter
        self.steps = Timing()
        self.commit_seconds = Recent()
        self.overlapped_seconds = Recent()  # the host's work, which drafting brings into the open
        self._cache, self._max_length = cache, max_length
        self._undrafted_seconds = 0.0

    def choose(self, decoding: list[Request], rows: int) -> dict[Request, int]:
        """The draft length of each request that should have one, within `rows` in all."""
        wanted = {r: r.sampling.draft_tokens for r in decoding if r.sampling.draft_tokens}
        if adaptive := [r for r in decoding if r.sampling.draft_tokens is None]:
            wanted |= self._adapt(adaptive, len(decoding))
        lengths = {}
        for request, length in wanted.items():
            room = request.max_length - len(request.tokens) - request.pending - 1
            if (length := min(length, room, rows)) > 0:
                lengths[request] = length
                rows -= length
        return lengths

    def propose(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        """Drafts with their pages reserved. A draft takes only pages that nobody holds."""
        drafts = {}
        for request, draft in self.drafter.propose(lengths).items():
            draft = request.trim_draft(draft)
            draft = draft[: self._cache.reserve(request, 1 + len(draft)) - 1]
            self._cache.trim(request, 1 + len(draft))
            if draft:
                drafts[request] = draft
        self._undrafted_seconds = 0.0
        return drafts

    def _adapt(self, requests: list[Request], rows: int) -> dict[Request, int]:
        seconds, per_row = self.steps.estimate(rows)
        if seconds <= 0:
            return {}
        speed = rows / seconds
        least, chances = max(per_row * speed, MIN_CHANCE), {}
        for request in requests:
            if draft := list_chances(self.drafter.rates(request), self._max_length, least):
                chances[request] = draft
        per_call, per_draft = self.drafter.cost()
        overhead = per_call + self.commit_seconds.median() + self.overlapped_seconds.median()
        lengths, gain = choose_lengths(list(chances.values()), speed, seconds, per_row, per_draft)
        if gain > overhead * speed:
            return dict(zip(chances, lengths, strict=True))
        self._undrafted_seconds += seconds
        probe_seconds = overhead + len(requests) * (per_draft + PROBE_LENGTH * per_row)
        if self._undrafted_seconds * PROBE_SHARE > probe_seconds:
            return dict.fromkeys(requests, min(PROBE_LENGTH, self._max_length))
        return {}


def create_speculation(
    args: ServerArgs, runner: StepRunner, cache: Cache, max_tokens: int, clock: Callable[[], float]
) -> Speculation | None:
    drafter: Drafter = NgramDrafter()
    if args.speculative_algorithm == "NONE":
        return None
    if args.speculative_algorithm == "DFLASH":
        drafter = BlockDrafter(runner, cache, args.chunked_prefill_size, max_tokens, clock)
    return Speculation(drafter, cache, args.speculative_num_draft_tokens - 1)
