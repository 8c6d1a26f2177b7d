"""Who gets the rows of the next step, under a token budget."""

from collections.abc import Iterable
from itertools import chain

from samewise.cache import Cache
from samewise.contracts.plan import MAX_COMMIT_ROWS
from samewise.scheduler.queues import Queues
from samewise.scheduler.request import Request
from samewise.scheduler.speculation import Speculation
from samewise.scheduler.step import Step

STEP_SECONDS = 0.15  # prompts are cut into steps this long while other requests are streaming
MIN_PROMPT_ROWS = 32  # but into no fewer rows, below which a step costs much the same


class Planner:
    def __init__(
        self, queues: Queues, cache: Cache, speculation: Speculation | None, max_rows: int
    ) -> None:
        self._queues, self._cache, self._speculation = queues, cache, speculation
        self._max_rows = max_rows
        self._max_drafting_rows = min(max_rows, MAX_COMMIT_ROWS) if cache.has_states else max_rows
        self._timely_rows = 2 * MIN_PROMPT_ROWS  # what fits in STEP_SECONDS

    def plan(self, tokens_known: bool) -> Step:
        """A row for each running request, then drafts, then prompts for the rest of the budget."""
        step, queues = Step(), self._queues
        preemptions = queues.preemptions
        decoding, reading = self._reserve_first_rows()
        taken = len(decoding) + len(reading)
        budget = self._max_rows - taken
        if decoding:
            budget = min(budget, max(MIN_PROMPT_ROWS, self._timely_rows - taken))
        candidates = []
        if queues.waiting and queues.preemptions == preemptions:  # or the room was just needed
            candidates = queues.list_candidates()

        if self._speculation and decoding:
            spare = self._max_drafting_rows - taken
            share = min(spare, budget) // 2 if reading or candidates else spare
            if lengths := self._speculation.choose(decoding, share):
                step.blocks = True  # a draft goes on from the last token, in this step or the next
                step.drafts = self._speculation.propose(lengths) if tokens_known else {}
            if step.drafts:
                budget = min(spare, budget) - sum(map(len, step.drafts.values()))
                step.plan.commit_follows = self._cache.has_states
        if reading or candidates:
            self._share_among_prompts(step, reading, candidates, budget)

        no_draft: list[int] = []
        for request in decoding:
            step.add(self._cache, request, 1, step.drafts.get(request, no_draft))
        for request, rows in step.prompts.items():
            step.add(self._cache, request, rows, no_draft)
        return step

    def note_time(self, step: Step, seconds: float) -> None:
        if step.prompts and step.rows >= MIN_PROMPT_ROWS and seconds > 0:
            self._timely_rows = int(step.rows * STEP_SECONDS / seconds)

    def _reserve_first_rows(self) -> tuple[list[Request], list[Request]]:
        """Split the running requests into those that decode and those that read their prompts."""
        decoding: list[Request] = []
        reading: list[Request] = []
        running = self._queues.running
        for request in list(running.values()):
            length = len(request.tokens) + request.pending
            if request.pending and length >= request.max_length:
                continue  # its last token is on the way
            while request.id in running and not self._cache.reserve(request, 1):
                self._queues.preempt_youngest()
            if request.id not in running:
                break
            decodes = length == request.computed + 1 and length > request.prompt_length
            (decoding if decodes else reading).append(request)
        return decoding, reading

    def _share_among_prompts(
        self, step: Step, reading: list[Request], candidates: list[Request], budget: int
    ) -> None:
        """Oldest first. But a long prompt lends half its rows to those that will end before it."""
        step.prompts = dict.fromkeys(reading, 1)
        if reading and reading[0].unread > budget:
            oldest, *others = reading
            shorter = self._queues.admit(candidates, step, longest=oldest.unread // 2)
            lent = self._read(step, chain(others, shorter), budget // 2)
            self._read(step, [oldest], budget - lent)
        else:
            self._read(step, chain(reading, self._queues.admit(candidates, step)), budget)

    def _read(self, step: Step, requests: Iterable[Request], budget: int) -> int:
        """Give out rows until a prompt cannot be read to its end, and return how many."""
        left = budget
        for request in requests if budget > 0 else ():
            had = step.prompts.get(request, 0)
            rows = self._cache.reserve(request, min(request.unread, had + left))
            step.prompts[request] = rows
            left -= rows - had
            if not left or rows < request.unread:
                break
        return budget - left
