"""An event loop on its own thread, so that callers need none, or may have any."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from samewise.contracts.errors import EngineDeadError

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._lock = threading.RLock()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="samewise-engine", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._stopping:
                work.close()
                raise EngineDeadError("the engine has been shut down")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def iterate(self, items: AsyncGenerator[T], owner: object) -> Iterator[T]:
        """The iterator holds on to `owner`, whose collection would stop this loop."""
        try:
            while (item := self.wait(_next(items))) is not None:
                yield item
        finally:
            self._discard(items)

    async def iterate_async(self, items: AsyncGenerator[T], owner: object) -> AsyncIterator[T]:
        try:
            while (item := await asyncio.wrap_future(self.submit(_next(items)))) is not None:
                yield item
        finally:
            self._discard(items)

    def stop(self, last_call: Callable[[], None]) -> None:
        """`last_call` runs on the loop, and must make all submitted work end."""

        async def finish() -> None:
            try:
                last_call()
                others = asyncio.all_tasks() - {asyncio.current_task()}
                await asyncio.gather(*others, return_exceptions=True)
                await self._loop.shutdown_asyncgens()
            finally:
                self._loop.stop()

        with self._lock:
            self.submit(finish())
            self._stopping = True
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _discard(self, items: AsyncGenerator[Any]) -> None:
        with self._lock:
            if not self._stopping:
                self.submit(_close(items))

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()


async def _next(items: AsyncGenerator[T]) -> T | None:
    return await anext(items, None)


async def _close(items: AsyncGenerator[Any]) -> None:
    await items.aclose()
