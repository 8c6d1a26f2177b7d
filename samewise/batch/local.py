"""Answers items on one engine, in order, with a bounded number open at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from samewise.args import ServerArgs
from samewise.batch.items import Item, Job, Result
from samewise.engine import open_frontend

# In multiples of --max-running-requests:
_OPEN = 2  # requests in the engine, so that one is always waiting to take a place that frees
_HELD = 16  # lines ahead of the oldest unfinished one, whose results wait in memory

# The tokenizer keeps a cache of words for each thread, which fills as the job goes on.
_TOKENIZING_THREADS = 2


def answer_locally(
    args: ServerArgs, items: Iterable[Item], write: Callable[[Result], None]
) -> None:
    asyncio.run(_answer(args, items, write))


async def _answer(args: ServerArgs, items: Iterable[Item], write: Callable[[Result], None]) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_TOKENIZING_THREADS))
    job = Job(args)
    tasks: deque[asyncio.Task[Result]] = deque()
    async with open_frontend(args, own_process=True) as frontend:
        running = frontend.context.args.max_running_requests
        places = asyncio.Semaphore(_OPEN * running)
        try:
            for item in items:
                await places.acquire()
                tasks.append(asyncio.create_task(job.answer(frontend, item)))
                tasks[-1].add_done_callback(lambda _: places.release())
                while tasks and (tasks[0].done() or len(tasks) > _HELD * running):
                    write(await tasks.popleft())
            while tasks:
                write(await tasks.popleft())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
