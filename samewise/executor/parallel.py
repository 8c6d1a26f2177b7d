"""Rank 0 of a tensor-parallel model: it repeats each of the scheduler's calls to the others."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
from torch import distributed

from samewise.args import Context
from samewise.contracts.errors import EngineDeadError
from samewise.contracts.plan import Commit, StepPlan, StepResult
from samewise.executor.followers import Followers
from samewise.executor.group import Group
from samewise.executor.start import build_executor

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for the main thread to meet the fault itself and tell the front


class Leader:
    def __init__(self, context: Context) -> None:
        context = msgspec.structs.replace(context, args=replace(context.args, api_key=None))
        self._closing = threading.Event()
        self._watchers: list[threading.Thread] = []
        self._followers = Followers(context, on_exit=self._on_loss)
        try:
            with self._naming_the_fault():
                self._group = Group(context.args, 0, self._followers.folder)
                self._watchers = self._group.watch(self._on_loss)
                self._group.send(msgspec.msgpack.encode(context))
                self._local = build_executor(context, 0, self._group.mailbox)
        except BaseException:
            self._end_followers()
            raise
        self.layout = self._local.layout
        self.mask_token, self.block_size = self._local.mask_token, self._local.block_size

    def launch(self, plan: StepPlan) -> None:
        with self._on_every_rank("launch", plan):
            self._local.launch(plan)

    def collect(self) -> StepResult:
        return self._local.collect()

    def commit(self, commits: list[Commit]) -> None:
        with self._on_every_rank("commit", commits):
            self._local.commit(commits)

    def propose(self, plan: StepPlan) -> list[int]:
        with self._on_every_rank("propose", plan):
            return self._local.propose(plan)

    def close(self) -> None:
        if not self._closing.is_set():
            with self._on_every_rank("close", None):
                self._end_followers()
        for watcher in self._watchers:
            watcher.join(_GRACE_SECONDS)

    @contextmanager
    def _on_every_rank(self, call: str, argument: object) -> Iterator[None]:
        with self._naming_the_fault():
            self._group.send(msgspec.msgpack.encode((call, argument)))
            yield

    @contextmanager
    def _naming_the_fault(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Gloo raises plain RuntimeErrors, which name its own source files or a timeout.
            text = str(error).lower()
            if not (isinstance(error, distributed.DistError) or "gloo" in text or "timed" in text):
                raise
            logger.error("%s", error)
            self._end_followers()
            raise EngineDeadError(
                "A tensor-parallel rank has ended, or has not answered within --dist-timeout. "
                "If it left a message, that is in its machine's log."
            ) from error

    def _on_loss(self, rank: int) -> None:
        if not self._closing.wait(_GRACE_SECONDS):
            logger.critical("Tensor-parallel rank %d has ended, so the engine stops.", rank)
            self._end_followers()
            os._exit(1)  # the main thread is idle, or waits for a collective that cannot finish

    def _end_followers(self) -> None:
        self._closing.set()
        self._followers.end()
