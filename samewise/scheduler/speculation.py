"""Before a step, who drafts how much; after it, keeping the rows that were right."""

from collections.abc import Callable

from samewise.args import ServerArgs
from samewise.cache import Cache
from samewise.contracts.plan import Commit, StepRunner
from samewise.scheduler.drafters import BlockDrafter, Drafter, NgramDrafter
from samewise.scheduler.request import Request
from samewise.scheduler.step import Step
from samewise.speculative.length import MIN_CHANCE, Recent, Timing, choose_lengths, list_chances

# While drafting does not pay, a short draft now and then shows whether that is still so.
PROBE_LENGTH = 2
PROBE_SHARE = 0.005  # of the time, at most
LOOKS = 32  # in a larger batch, requests that promised nothing take turns to be looked at


class Speculation:
    def __init__(
        self,
        args: ServerArgs,
        runner: StepRunner,
        cache: Cache,
        max_tokens: int,
        clock: Callable[[], float],
    ) -> None:
        self.drafter: Drafter = NgramDrafter()
        if args.speculative_algorithm == "DFLASH":
            self.drafter = BlockDrafter(runner, cache, args.chunked_prefill_size, max_tokens, clock)
        self.step_timing = Timing()
        self.overlapped_seconds = Recent()  # the host's work, which drafting brings into the open
        self._commit_seconds = Recent()
        self._runner, self._cache, self._clock = runner, cache, clock
        self._max_length = args.speculative_num_draft_tokens - 1  # unless a request fixes its own
        self._undrafted_seconds = 0.0
        self._chances: dict[Request, list[float]] = {}  # of the last step's promising requests
        self._turn = 0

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

    def keep_accepted(self, step: Step) -> None:
        """Book the rows of accepted proposals, and give back the pages of the others."""
        cache, commits = self._cache, []
        for segment, share in enumerate(step.shares):
            request, draft = share.request, share.draft
            if not draft or request.failed:
                continue
            accepted = request.unread - 1  # the newest token has had no row
            request.count_draft(len(draft), accepted)
            self.drafter.learn(request, len(draft), accepted)
            cache.trim(request, accepted)
            if accepted:
                cache.settle(request)
                cache.reserve(request, accepted)
                source, saves = request.state_source, cache.advance(request, accepted)
                # Row 0 was certain, so the step itself saved the state after it.
                commits.append(Commit(segment, 1, source, [(1 + row, slot) for row, slot in saves]))
        if commits and step.plan.commit_follows:
            began = self._clock()
            self._runner.commit(commits)
            self._commit_seconds.add(self._clock() - began)
            cache.release_sources()

    def _adapt(self, requests: list[Request], rows: int) -> dict[Request, int]:
        """Lengths that should save time in a step of `rows` rows; else a probe, or none."""
        seconds, per_row = self.step_timing.estimate(rows)
        if seconds <= 0:
            return {}
        speed = rows / seconds
        chances = self._list_chances(requests, max(per_row * speed, MIN_CHANCE))
        per_call, per_draft = self.drafter.cost()
        overhead = per_call + self._commit_seconds.median() + self.overlapped_seconds.median()
        lengths, gain = choose_lengths(list(chances.values()), speed, seconds, per_row, per_draft)
        if gain > overhead * speed:
            return dict(zip(chances, lengths, strict=True))
        self._undrafted_seconds += seconds
        probe_seconds = overhead + len(requests) * (per_draft + PROBE_LENGTH * per_row)
        if self._undrafted_seconds * PROBE_SHARE > probe_seconds:
            return dict.fromkeys(requests, min(PROBE_LENGTH, self._max_length))
        return {}

    def _list_chances(self, requests: list[Request], least: float) -> dict[Request, list[float]]:
        self._turn += 1
        every, chances = -(-len(requests) // LOOKS), {}
        for index, request in enumerate(requests, self._turn):
            if index % every == 0 or request in self._chances:
                rates = self.drafter.rates(request)
                if draft := list_chances(rates, self._max_length, least):
                    chances[request] = draft
        self._chances = chances
        return chances
