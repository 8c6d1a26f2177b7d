"""The scheduler's process, from the other end of its sockets."""

import asyncio
import dataclasses
import subprocess
import sys

from msgspec import structs

from samewise.args import ServerArgs, resolve
from samewise.contracts.messages import Failed
from samewise.engine.transport import SchedulerProcess
from tests.checkpoints import tiny_checkpoint


def test_a_start_up_error_reaches_the_front():
    async def first_event():
        process, events = SchedulerProcess(), asyncio.Queue()
        try:
            context = resolve(ServerArgs(model_path=str(tiny_checkpoint("llama"))))
            args = dataclasses.replace(context.args, max_total_tokens=10**12)
            process.send(structs.replace(context, args=args))
            process.listen(events.put_nowait)
            return await asyncio.wait_for(events.get(), 120)
        finally:
            process.close(gracefully=False)

    event = asyncio.run(first_event())
    assert isinstance(event, Failed) and event.message.startswith("--max-total-tokens")


def test_it_ends_with_the_front_and_removes_its_sockets(tmp_path):
    command = [sys.executable, "-m", "samewise.scheduler", str(tmp_path)]
    assert subprocess.run(command, input=b"", timeout=60, check=False).returncode == 1
    assert not tmp_path.exists()
