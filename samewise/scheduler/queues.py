"""Which requests run and which wait: admission in order of arrival, and preemption."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf

from samewise.cache import Cache, Hit, common_length
from samewise.scheduler.request import Request
from samewise.scheduler.step import Step

MIN_SHARED = 8  # tokens in common with a running prompt that are worth waiting a step for


class Queues:
    def __init__(self, cache: Cache, max_running: int) -> None:
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # oldest first
        self.preemptions = 0
        self._cache, self._max_running = cache, max_running
        self._stalled: tuple[Request, list[int]] | None = None  # who did not fit, and into what

    def remove(self, request: Request) -> None:
        self.waiting.pop(request.id, None)
        self.running.pop(request.id, None)
        self._cache.release(request, keep=not request.failed)

    def preempt_youngest(self) -> None:
        """What it has computed stays in the cache, for as long as there is room."""
        request = next(reversed(self.running.values()))
        self.remove(request)
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        request.preemptions += 1
        self.preemptions += 1

    def list_candidates(self) -> list[Request]:
        """The first in line, as many as there are places for."""
        if self._still_stalled():
            return []
        return list(islice(self.waiting.values(), self._max_running - len(self.running)))

    def admit(
        self, candidates: list[Request], step: Step, longest: float = inf
    ) -> Iterator[Request]:
        """Start candidates one at a time, each when the caller asks for it and has rows to give.

        It ends at one that does not fit, or has more than `longest` tokens that are not cached.
        """
        for request in candidates:
            leader = request.leader
            if leader and leader in step.prompts and leader.computed < request.shared:
                continue
            hit = self._cache.match(request, request.resume_limit)
            if self._follows(request, hit, step.prompts):
                continue
            if len(request.tokens) - hit.length > longest:
                return
            # A page to grow into for each running request makes preemption rare.
            if not self._cache.attach(request, hit, len(self.running), step.plan):
                self._stalled = request, self._cache.count_available()
                return
            if not request.preemptions:
                request.cached_tokens = hit.length
            request.leader = None
            self.running[request.id] = self.waiting.pop(request.id)
            yield request

    def _still_stalled(self) -> bool:
        """Matching a long prompt again on every step would slow the requests that it waits for."""
        if self._stalled and self.running:
            request, before = self._stalled
            pools = zip(self._cache.count_available(), before, strict=True)
            if request is next(iter(self.waiting.values())) and all(a <= b for a, b in pools):
                return True
        self._stalled = None
        return False

    def _follows(self, request: Request, hit: Hit, reading: Iterable[Request]) -> bool:
        """Hold a request back if a running one is about to compute more of its prompt."""
        # Each wait must be for more than the last, or a cache with no room would never let it in.
        least = max(hit.length, request.shared) + MIN_SHARED
        if not self._cache.shares_running or least > request.resume_limit:
            return False
        probe = slice(least - MIN_SHARED, least)
        probed = request.tokens[probe]
        for other in reading:
            if other.tokens[probe] == probed and other.salt == request.salt:
                shared = min(common_length(request.tokens, other.tokens), request.resume_limit)
                shared = min(shared, len(other.tokens) - 1)
                if shared >= least and shared > other.computed:
                    other.points.add_branch(shared, other.computed)
                    request.leader, request.shared = other, shared
                    return True
        return False
