"""The scheduler: requests come in, steps are launched and collected, progress goes out."""

import time
from collections import deque
from collections.abc import Callable
from copy import copy

from samewise.args import Context
from samewise.cache import Cache
from samewise.contracts.messages import Generate, Progress, Stats
from samewise.contracts.plan import StepRunner
from samewise.scheduler.intake import Intake
from samewise.scheduler.planner import Planner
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
        self._planner = Planner(
            cache, self._speculation, args.chunked_prefill_size, args.max_running_requests
        )
        self._in_flight: deque[Step] = deque()
        self._progress: list[Progress] = []
        self._totals = Stats()
        self._collected_at = 0.0

    def step(self) -> list[Progress]:
        """Launch a step, and collect all but the one that the next may overlap."""
        for request in self._intake.take_ready():
            if request.finish:
                self._finish(request)
            else:
                self._planner.waiting[request.id] = request

        step = self._planner.plan(tokens_known=not self._in_flight)
        if step.shares:
            self._launch(step)
        overlaps = self._overlap and step.shares and not step.blocks
        while len(self._in_flight) > (1 if overlaps else 0):
            self._collect(self._in_flight.popleft())
        for request, _, _, _ in step.shares:
            if request.computed >= request.settle_at and not request.finish:
                self._cache.settle(request)

        progress, self._progress = self._progress, []
        if not self.busy:
            self._cache.check_idle()
        return progress

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do now."""
        planner = self._planner
        steps = self._in_flight or planner.running or planner.waiting
        return bool(steps or self._progress or self._intake.ready)

    @property
    def compiling(self) -> bool:
        """Whether a grammar that is being compiled will give `step` something to do."""
        return bool(self._intake.compiling)

    def add(self, command: Generate) -> None:
        self._intake.add(command)

    def abort(self, request_id: int) -> None:
        planner = self._planner
        request = planner.running.get(request_id) or planner.waiting.get(request_id)
        if request := request or self._intake.withdraw(request_id):
            request.end("abort")
            self._finish(request)

    def flush_cache(self) -> None:
        self._cache.flush()

    def stats(self) -> Stats:
        stats, pools = self._totals, self._cache.pools.items()
        stats.running = len(self._planner.running)
        stats.waiting = len(self._planner.waiting) + len(self._intake.ready)
        stats.waiting += len(self._intake.compiling)
        stats.preemptions = self._planner.preemptions
        stats.total = {name: pool.size for name, pool in pools}
        stats.free = {name: len(pool.free) for name, pool in pools}
        stats.evictable = {name: len(pool.evictable) for name, pool in pools}
        return copy(stats)

    def _launch(self, step: Step) -> None:
        step.launched_at = self._clock()
        self._runner.launch(step.plan)
        self._cache.release_sources()
        self._in_flight.append(step)
        self._totals.steps += 1
        if self._speculation and self._overlap and not step.has_drafts:
            self._speculation.overlapped_seconds.add(self._clock() - self._collected_at)

    def _collect(self, step: Step) -> None:
        result = self._runner.collect()
        began, self._collected_at = max(step.launched_at, self._collected_at), self._clock()
        self._planner.note_time(step, self._collected_at - began)
        if self._speculation:
            self._speculation.steps.add(step.rows, self._collected_at - began)

        finished: list[tuple[Request, Progress | None]] = []
        for request, pick, scored, draft in step.shares:
            if request.finish:
                continue  # it ended while this step was in flight
            progress = None
            if scored:
                request.accept_scores(result, range(pick, pick + scored))
            if draft is not None:
                progress = request.accept_tokens(result, pick + scored, draft)
                self._totals.generated_tokens += len(progress.tokens)
            if request.finish:
                finished.append((request, progress))
            elif progress:
                self._progress.append(progress)
        if self._speculation and step.has_drafts:
            self._speculation.keep_accepted(step)
        for request, progress in finished:
            self._finish(request, progress)

    def _finish(self, request: Request, progress: Progress | None = None) -> None:
        progress = progress or Progress(request.id, [])
        progress.finish = finish = request.report()
        self._progress.append(progress)
        self._planner.remove(request)
        if self._speculation:
            self._speculation.drafter.forget(request)
        totals = self._totals
        if request.steps:
            totals.prompt_tokens += request.prompt_length
            totals.cached_tokens += request.cached_tokens
        if finish.verify_steps:
            totals.verify_steps += finish.verify_steps
            totals.verified_tokens += request.generated - 1
