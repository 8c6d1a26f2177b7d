"""Who gets the rows of the next step: first come, first served, under a token budget."""

from collections import OrderedDict
from itertools import islice

from samewise.cache import Cache, Hit, common_length
from samewise.contracts.plan import MAX_COMMIT_ROWS
from samewise.scheduler.request import Request
from samewise.scheduler.speculation import Speculation
from samewise.scheduler.step import Step

STEP_SECONDS = 0.15  # prompts are cut into steps this long while other requests are streaming
MIN_PROMPT_ROWS = 32  # but into no fewer rows, below which a step costs much the same
MIN_SHARED = 8  # tokens in common with a running prompt that are worth waiting a step for


class Planner:
    def __init__(
        self, cache: Cache, speculation: Speculation | None, max_rows: int, max_running: int
    ) -> None:
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # oldest first
        self.preemptions = 0
        self._cache, self._speculation = cache, speculation
        self._max_rows, self._max_running = max_rows, max_running
        self._max_drafting_rows = min(max_rows, MAX_COMMIT_ROWS) if cache.has_states else max_rows
        self._timely_rows = 2 * MIN_PROMPT_ROWS  # what fits in STEP_SECONDS
        self._stalled: tuple[Request, list[int]] | None = None  # who did not fit, and into what

    def plan(self, tokens_known: bool) -> Step:
        """A row for each running request, then drafts, then prompts for the rest of the budget."""
        step, preemptions = Step(), self.preemptions
        decoding, reading = self._reserve_first_rows()
        budget = self._max_rows - len(decoding)
        if decoding:
            budget = min(budget, max(MIN_PROMPT_ROWS, self._timely_rows - len(decoding)))

        drafts: dict[Request, list[int]] = {}
        if self._speculation and decoding:
            spare = self._max_drafting_rows - len(decoding)
            contested = reading or (self.waiting and len(self.running) < self._max_running)
            share = min(spare, budget) // 2 if contested else spare
            lengths = self._speculation.choose(decoding, share)
            step.blocks = bool(lengths)
            if lengths and tokens_known and (drafts := self._speculation.propose(lengths)):
                budget = min(spare, budget) - sum(map(len, drafts.values()))

        prompts: dict[Request, int] = {}
        for request in reading:
            budget = self._read_prompt(request, prompts, budget)
        if self.preemptions == preemptions:
            self._admit(prompts, budget, step)

        no_draft: list[int] = []
        for request in decoding:
            step.add(self._cache, request, 1, drafts.get(request, no_draft))
        for request, rows in prompts.items():
            step.add(self._cache, request, rows, no_draft)
        step.reads_prompt, step.has_drafts = bool(prompts), bool(drafts)
        step.plan.commit_follows = step.has_drafts and self._cache.has_states
        return step

    def remove(self, request: Request) -> None:
        self.waiting.pop(request.id, None)
        self.running.pop(request.id, None)
        self._cache.release(request, keep=not request.failed)

    def note_time(self, step: Step, seconds: float) -> None:
        if step.reads_prompt and step.rows >= MIN_PROMPT_ROWS and seconds > 0:
            self._timely_rows = int(step.rows * STEP_SECONDS / seconds)

    def _reserve_first_rows(self) -> tuple[list[Request], list[Request]]:
        """Split the running requests into those that decode and the one that reads its prompt."""
        decoding: list[Request] = []
        reading: list[Request] = []
        for request in list(self.running.values()):
            length = len(request.tokens) + request.pending
            if request.pending and length >= request.max_length:
                continue  # its last token is on the way
            while request.id in self.running and not self._cache.reserve(request, 1):
                self._preempt_youngest()
            if request.id not in self.running:
                break
            decodes = length == request.computed + 1 and length > request.prompt_length
            (decoding if decodes else reading).append(request)
        return decoding, reading

    def _preempt_youngest(self) -> None:
        """What it has computed stays in the cache, for as long as there is room."""
        request = next(reversed(self.running.values()))
        self.remove(request)
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        request.preemptions += 1
        self.preemptions += 1

    def _read_prompt(self, request: Request, prompts: dict[Request, int], budget: int) -> int:
        """Return the budget that is left, which is none unless this prompt is read to its end."""
        unread = len(request.tokens) - request.computed
        prompts[request] = rows = self._cache.reserve(request, min(unread, budget))
        return budget - rows if rows == unread else 0

    def _admit(self, prompts: dict[Request, int], budget: int, step: Step) -> None:
        if budget <= 0 or not self.waiting or self._still_stalled():
            return
        admitted = []
        for request in islice(self.waiting.values(), self._max_running - len(self.running)):
            leader = request.leader
            if leader and leader in prompts and leader.computed < request.shared:
                continue
            hit = self._cache.match(request, request.resume_limit)
            if self._follows(request, hit, prompts):
                continue
            # A page to grow into for each running request makes preemption rare.
            if not self._cache.attach(request, hit, len(self.running), step.plan):
                self._stalled = request, self._cache.count_available()
                break
            if not request.preemptions:
                request.cached_tokens = hit.length
            request.leader = None
            self.running[request.id] = request
            admitted.append(request.id)
            if not (budget := self._read_prompt(request, prompts, budget)):
                break
        for request_id in admitted:
            del self.waiting[request_id]

    def _still_stalled(self) -> bool:
        """Matching a long prompt again on every step would slow the requests that it waits for."""
        if self._stalled and self.running:
            request, before = self._stalled
            pools = zip(self._cache.count_available(), before, strict=True)
            if request is next(iter(self.waiting.values())) and all(a <= b for a, b in pools):
                return True
        self._stalled = None
        return False

    def _follows(self, request: Request, hit: Hit, prompts: dict[Request, int]) -> bool:
        """Hold a request back if a running one is about to compute more of its prompt."""
        # Each wait must be for more than the last, or a cache with no room would never let it in.
        least = max(hit.length, request.shared) + MIN_SHARED
        if not self._cache.shares_running or least > request.resume_limit:
            return False
        probe = slice(least - MIN_SHARED, least)
        probed = request.tokens[probe]
        for other in prompts:
            if other.tokens[probe] == probed and other.salt == request.salt:
                shared = min(common_length(request.tokens, other.tokens), request.resume_limit)
                shared = min(shared, len(other.tokens) - 1)
                if shared >= least and shared > other.computed:
                    other.points.add_branch(shared, other.computed)
                    request.leader, request.shared = other, shared
                    return True
        return False
