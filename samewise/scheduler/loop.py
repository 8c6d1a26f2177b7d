"""The scheduler: requests come in, steps are launched and collected, progress goes out."""

import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from samewise.args import Context
from samewise.cache import Cache
from samewise.contracts.messages import Generate, Progress, Stats
from samewise.contracts.plan import StepRunner
from samewise.scheduler.intake import Intake
from samewise.scheduler.planner import Planner
from samewise.scheduler.queues import Queues
from samewise.scheduler.request import Request
from samewise.scheduler.speculation import Speculation
from samewise.scheduler.step import Step


class Scheduler:
    def __init__(
        self, context: Context, runner: StepRunner, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        args = context.args
        self._runner, self._clock = runner, clock
        self._overlap = not args.disable_overlap_schedule
        self._cache = cache = Cache(
            runner.layout,
            reuse=not args.disable_radix_cache,
            snapshots=args.mamba_radix_cache_strategy != "no_buffer",
            track_interval=args.mamba_track_interval,
        )
        self._intake = Intake(context, cache.max_tokens)
        self.max_total_tokens = self._intake.max_length
        self._speculation = None
        if args.speculative_algorithm != "NONE":
            self._speculation = Speculation(args, runner, cache, self.max_total_tokens, clock)
        self._queues = Queues(cache, args.max_running_requests)
        self._planner = Planner(self._queues, cache, self._speculation, args.chunked_prefill_size)
        self._in_flight: deque[Step] = deque()
        self._progress: list[Progress] = []
        self._totals = Stats()
        self._collected_at = 0.0

    def step(self) -> list[Progress]:
        """Launch a step, and collect all but the one that the next may overlap."""
        for request in self._intake.take_compiled():
            self._enqueue(request)

        step = self._planner.plan(tokens_known=not self._in_flight)
        if step.shares:
            self._launch(step)
        overlaps = self._overlap and step.shares and not step.blocks
        while len(self._in_flight) > (1 if overlaps else 0):
            self._collect(self._in_flight.popleft())
        for share in step.shares:  # their input tokens are known by now, so others may reuse them
            request = share.request
            if request.computed >= request.settle_at and not request.finish:
                self._cache.settle(request)

        progress, self._progress = self._progress, []
        if not self.busy:
            self._cache.check_idle()
        return progress

    def _launch(self, step: Step) -> None:
        step.launched_at = self._clock()
        self._runner.launch(step.plan)
        self._cache.release_sources()
        self._in_flight.append(step)
        self._totals.steps += 1
        if self._speculation and self._overlap and not step.drafts:
            self._speculation.overlapped_seconds.add(self._clock() - self._collected_at)

    def _collect(self, step: Step) -> None:
        result = self._runner.collect()
        began, self._collected_at = max(step.launched_at, self._collected_at), self._clock()
        self._planner.note_time(step, self._collected_at - began)
        if self._speculation:
            self._speculation.step_timing.add(step.rows, self._collected_at - began)

        finished: list[tuple[Request, Progress | None]] = []
        for share in step.shares:
            request, first, progress = share.request, share.first_pick, None
            if request.finish:
                continue  # it ended while this step was in flight
            if share.scored:
                request.accept_scores(result, range(first, first + share.scored))
            if share.draft is not None:
                progress = request.accept_tokens(result, first + share.scored, share.draft)
                self._totals.generated_tokens += len(progress.tokens)
            if request.finish:
                finished.append((request, progress))
            elif progress:
                self._progress.append(progress)
        if self._speculation and step.drafts:
            self._speculation.keep_accepted(step)  # before the finished ones give up their pages
        for request, progress in finished:
            self._finish(request, progress)

    def _enqueue(self, request: Request) -> None:
        if request.finish:
            self._finish(request)
        else:
            self._queues.waiting[request.id] = request

    def _finish(self, request: Request, progress: Progress | None = None) -> None:
        progress = progress or Progress(request.id, [])
        progress.finish = finish = request.report()
        self._progress.append(progress)
        self._queues.remove(request)
        if self._speculation:
            self._speculation.drafter.forget(request)
        totals = self._totals
        if request.steps:
            totals.prompt_tokens += request.prompt_length
            totals.cached_tokens += request.cached_tokens
        if finish.verify_steps:
            totals.verify_steps += finish.verify_steps
            totals.verified_tokens += request.generated - 1

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do now."""
        queues = self._queues
        return bool(queues.running or queues.waiting or self._in_flight or self._progress)

    @property
    def compiling(self) -> bool:
        """Whether a grammar that is being compiled will give `step` something to do."""
        return bool(self._intake.compiling)

    def add(self, command: Generate) -> None:
        if request := self._intake.add(command):
            self._enqueue(request)

    def abort(self, request_id: int) -> None:
        queued = self._queues.running.get(request_id) or self._queues.waiting.get(request_id)
        if request := queued or self._intake.withdraw(request_id):
            request.end("abort")
            self._finish(request)

    def flush_cache(self) -> None:
        self._cache.flush()

    def stats(self) -> Stats:
        queues, pools = self._queues, self._cache.pools.items()
        return replace(
            self._totals,
            running=len(queues.running),
            waiting=len(queues.waiting) + len(self._intake.compiling),
            preemptions=queues.preemptions,
            total={name: pool.size for name, pool in pools},
            free={name: len(pool.free) for name, pool in pools},
            evictable={name: len(pool.evictable) for name, pool in pools},
        )
