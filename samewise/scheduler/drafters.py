"""The two sources of drafts: the request's own text, and a draft model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Protocol

from samewise.cache import Cache
from samewise.contracts.plan import Pick, Sampler, Segment, StepPlan, StepRunner
from samewise.scheduler.request import Request
from samewise.speculative.length import Acceptance, Timing
from samewise.speculative.ngram import NgramIndex

GREEDY = Sampler()


class Drafter(Protocol):
    def rates(self, request: Request) -> Iterator[float]:
        """For each further proposal, the chance that it is right if those before it are."""

    def cost(self) -> tuple[float, float]:
        """The seconds that `propose` takes: for a call, and for each request in it."""

    def propose(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        """Drafts of at most these lengths."""

    def learn(self, request: Request, proposed: int, accepted: int) -> None: ...

    def forget(self, request: Request) -> None: ...


class NgramDrafter:
    def __init__(self) -> None:
        self._indexes: dict[Request, NgramIndex] = {}

    def rates(self, request: Request) -> Iterator[float]:
        return self._index(request).rates()

    def cost(self) -> tuple[float, float]:
        return 0.0, 0.0

    def propose(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        return {request: self._index(request).propose(n) for request, n in lengths.items()}

    def learn(self, request: Request, proposed: int, accepted: int) -> None:
        """The index learns from the text itself."""

    def forget(self, request: Request) -> None:
        self._indexes.pop(request, None)

    def _index(self, request: Request) -> NgramIndex:
        if request not in self._indexes:
            self._indexes[request] = NgramIndex(request.tokens)
        return self._indexes[request]


class BlockDrafter:
    """DFlash: one pass over the last token and a block of masks, in the request's own pages."""

    def __init__(
        self,
        runner: StepRunner,
        cache: Cache,
        max_rows: int,
        max_length: int,
        clock: Callable[[], float],
    ) -> None:
        self._runner, self._cache, self._clock = runner, cache, clock
        self._block = min(runner.block_size, max_rows)
        self._per_plan, self._max_length = max_rows // self._block, max_length
        self._timing = Timing()
        overall = Acceptance()
        self._records: dict[Request, Acceptance] = defaultdict(lambda: Acceptance(overall))

    def rates(self, request: Request) -> Iterator[float]:
        return iter([self._records[request].rate()] * (self._block - 1))

    def cost(self) -> tuple[float, float]:
        seconds, per_request = self._timing.estimate(1)
        return seconds - per_request, per_request

    def propose(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        segments = [self._segment(request, length) for request, length in lengths.items()]
        wanted = [segment for segment in segments if segment.picks]
        tokens = []
        for first in range(0, len(wanted), self._per_plan):
            plan, began = StepPlan(wanted[first : first + self._per_plan]), self._clock()
            tokens += self._runner.propose(plan)
            self._timing.add(len(plan.segments), self._clock() - began)
        proposals = iter(tokens)
        return {
            request: [next(proposals) for _ in segment.picks]
            for request, segment in zip(lengths, segments, strict=True)
        }

    def learn(self, request: Request, proposed: int, accepted: int) -> None:
        self._records[request].add(proposed, accepted)

    def forget(self, request: Request) -> None:
        self._records.pop(request, None)

    def _segment(self, request: Request, length: int) -> Segment:
        # The whole block runs however few proposals are wanted: the draft was trained on it.
        rows = self._cache.reserve(request, min(self._block, self._max_length - request.computed))
        tokens = [request.tokens[-1]] + [self._runner.mask_token] * (rows - 1)
        picks = [Pick(row, GREEDY) for row in range(1, min(rows, length + 1))]
        pages, window_pages = request.pages.tobytes(), request.window_pages.tobytes()
        return Segment(request.computed, tokens, pages, picks, window_pages)
