"""The front process's core, which the Engine, the server and batch jobs all drive."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from samewise.args import ServerArgs, resolve
from samewise.contracts.errors import ConfigError, EngineDeadError, OverloadedError, RequestError
from samewise.contracts.messages import (
    Abort,
    Event,
    Failed,
    FlushCache,
    GetStats,
    Progress,
    Ready,
    Reply,
    Stats,
    StepOutput,
)
from samewise.engine import limits
from samewise.engine.fingerprint import fingerprint
from samewise.engine.generation import Generation
from samewise.engine.intake import Intake
from samewise.engine.latency import Latencies
from samewise.engine.tokenizer import Tokenizer, import_transformers_without_torch
from samewise.engine.transport import SchedulerProcess

logger = logging.getLogger(__name__)


@dataclass
class _Request:
    name: str
    streamed: bool
    changed: set[int] = field(default_factory=set)  # indices of generations with news
    news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Open:
    """A generation that the scheduler has yet to finish."""

    generation: Generation
    request: _Request
    index: int
    last_heard: float

    def announce(self) -> None:
        self.request.changed.add(self.index)
        self.request.news.set()


class Frontend:
    """Owns one scheduler process. After `start`, use it from that event loop only."""

    intake: Intake

    def __init__(self, args: ServerArgs, own_process: bool = False) -> None:
        """`own_process`: nothing else in this process uses transformers, as in a command."""
        self._scheduler = SchedulerProcess()
        try:
            if own_process:
                import_transformers_without_torch()
            self.context = resolve(args)
            self._scheduler.send(self.context)
            args = self.context.args
            logger.info(
                "loading %s: %s, %s, %s kernels, %d threads, speculation %s, determinism %s",
                *(args.model_path, args.device, args.quantization or args.dtype),
                *(args.attention_backend, args.threads, args.speculative_algorithm),
                "on" if args.enable_deterministic_inference else "off",
            )
            self._tokenizer = None if args.skip_tokenizer_init else Tokenizer(args)
            self.fingerprint = fingerprint(self.context)
        except BaseException:
            self._scheduler.close(gracefully=False)
            raise
        self.scheduler_pid = self._scheduler.pid
        # A server sets this limit on open generations. Without it, callers are trusted.
        self.capacity: int | None = None
        self.first_token_times = Latencies()
        self.inter_token_times = Latencies()
        self.ended = asyncio.Event()
        self.cause_of_end = ""
        self._started = asyncio.Event()
        self._room = 0
        self._open: dict[int, _Open] = {}
        self._questions: dict[int, asyncio.Future[Stats]] = {}
        self._question_ids = itertools.count()

    async def start(self) -> None:
        """Wait until the model is loaded."""
        self._scheduler.listen(self._handle)
        await self._started.wait()
        if self.ended.is_set():
            raise ConfigError(self.cause_of_end)
        self.intake = Intake(self.context, self._tokenizer, self._room)

    def close(self) -> None:
        serving = self._started.is_set() and not self.ended.is_set()
        self._end("the engine has been shut down")
        self._scheduler.close(gracefully=serving)

    async def run(
        self, generations: Sequence[Generation], name: str, streamed: bool
    ) -> AsyncGenerator[int]:
        """Yields the index of each generation as it finishes or, if streamed, grows.

        Nothing queues up for a slow reader, who just finds more in each generation. Closing the
        iterator aborts whatever has not finished.
        """
        self.check_room(len(generations))
        commands = [generation.command for generation in generations]
        if self.capacity is not None:
            limits.check_totals(commands, self._room)
        request, now = _Request(name, streamed), time.monotonic()
        self._scheduler.send(commands)
        for index, generation in enumerate(generations):
            self._open[generation.command.id] = _Open(generation, request, index, now)
        unfinished = len(generations)
        try:
            while unfinished:
                await request.news.wait()
                request.news.clear()
                for index in sorted(request.changed):
                    request.changed.remove(index)
                    unfinished -= generations[index].finish is not None
                    yield index
        finally:
            ids = [g.command.id for g in generations if self._open.pop(g.command.id, None)]
            self._abort(ids)

    def check_room(self, generations: int) -> None:
        self.check_alive()
        if self.capacity is None or len(self._open) + generations <= self.capacity:
            return
        if generations > self.capacity:
            raise RequestError(f"{generations} sequences can never fit a queue of {self.capacity}")
        raise OverloadedError(f"the queue is full ({self.capacity} sequences); try again later")

    def check_alive(self) -> None:
        if self.ended.is_set():
            raise EngineDeadError(self.cause_of_end)

    def abort(self, name: str | None) -> int:
        """End the named request, or all, with the reason "abort". Returns how many sequences."""
        ids = [id for id, entry in self._open.items() if name in (None, entry.request.name)]
        self._abort(ids)
        return len(ids)

    async def stats(self) -> Stats:
        return await self._ask(GetStats(next(self._question_ids)))

    async def flush_cache(self) -> Stats:
        return await self._ask(FlushCache(next(self._question_ids)))

    async def _ask(self, question: GetStats | FlushCache) -> Stats:
        self.check_alive()
        answer = self._questions[question.id] = asyncio.get_running_loop().create_future()
        self._scheduler.send([question])
        return await answer

    def _abort(self, ids: list[int]) -> None:
        if ids:
            self._scheduler.send([Abort(id) for id in ids])

    def _handle(self, event: Event) -> None:
        match event:
            case StepOutput():
                self._advance(event.progress)
            case Reply():
                answer = self._questions.pop(event.id, None)
                if answer and not answer.cancelled():
                    answer.set_result(event.stats)
            case Ready():
                self._room = event.max_total_tokens
                self._started.set()
            case Failed():
                self._end(event.message)

    def _advance(self, step: list[Progress]) -> None:
        now, stopped = time.monotonic(), []
        for progress in step:
            entry = self._open.get(progress.id)
            if entry is None:  # its reader has left
                continue
            if progress.tokens:
                times = (
                    self.inter_token_times if entry.generation.tokens else self.first_token_times
                )
                times.add(now - entry.last_heard, len(progress.tokens))
                entry.last_heard = now
            if entry.generation.advance(progress):
                stopped.append(progress.id)
            if progress.finish:
                del self._open[progress.id]
            if progress.finish or entry.request.streamed:
                entry.announce()
        self._abort(stopped)

    def _end(self, cause: str) -> None:
        if self.ended.is_set():
            return
        self.cause_of_end = cause
        self.ended.set()
        self._started.set()
        for entry in self._open.values():
            entry.generation.fail(EngineDeadError(cause))
            entry.announce()
        for answer in self._questions.values():
            if not answer.cancelled():
                answer.set_exception(EngineDeadError(cause))
        self._open.clear()
        self._questions.clear()


@asynccontextmanager
async def open_frontend(args: ServerArgs, own_process: bool = False) -> AsyncIterator[Frontend]:
    frontend = Frontend(args, own_process)
    try:
        await frontend.start()
        yield frontend
    finally:
        frontend.close()
