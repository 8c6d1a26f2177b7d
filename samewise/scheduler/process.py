"""The scheduler's process: sockets around the loop.

The front sends the context, and then lists of commands. It keeps our standard input open for as
long as it lives.
"""

import gc
import logging
import os
import shutil
import sys
import threading
from contextlib import closing
from pathlib import Path

import zmq
from msgspec import msgpack

from samewise.args import Context, current, publish
from samewise.contracts import messages
from samewise.contracts.errors import SamewiseError
from samewise.contracts.plan import Pick, Sampler, Segment, StepPlan, StepRunner
from samewise.scheduler.loop import Scheduler

logger = logging.getLogger(__name__)

GRAMMAR_POLL_MS = 1
# Plain ints: pyzmq's flag enums cost more than receiving a message does.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Channel:
    def __init__(self, folder: Path) -> None:
        self._zmq = zmq.Context()
        self._commands, self._events = self._zmq.socket(zmq.PULL), self._zmq.socket(zmq.PUSH)
        self._commands.hwm = self._events.hwm = 0
        self._commands.bind(f"ipc://{folder}/commands")
        self._events.connect(f"ipc://{folder}/events")
        self._decoder = msgpack.Decoder(list[messages.Command])

    def receive_context(self) -> Context:
        return msgpack.decode(self._commands.recv(), type=Context)

    def receive(self, wait_ms: int | None) -> list[messages.Command]:
        """All that has arrived after waiting so long for it; None waits without end."""
        if wait_ms != 0:
            self._commands.poll(wait_ms)
        commands = []
        while self._commands.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
            commands += self._decoder.decode(self._commands.recv())
        return commands

    def send(self, event: messages.Event) -> None:
        self._events.send(msgpack.encode(event))

    def close(self) -> None:
        self._zmq.destroy(linger=1000)


def serve(scheduler: Scheduler, channel: Channel) -> None:
    while True:
        idle_wait = GRAMMAR_POLL_MS if scheduler.compiling else None
        for command in channel.receive(0 if scheduler.busy else idle_wait):
            match command:
                case messages.Generate():
                    scheduler.add(command)
                case messages.Abort():
                    scheduler.abort(command.id)
                case messages.FlushCache():
                    scheduler.flush_cache()
                    channel.send(messages.Reply(command.id, scheduler.stats()))
                case messages.GetStats():
                    channel.send(messages.Reply(command.id, scheduler.stats()))
                case messages.Shutdown():
                    return
        if progress := scheduler.step():
            channel.send(messages.StepOutput(progress))


def main(folder: Path) -> None:
    status = 1
    with closing(Channel(folder)) as channel:
        threading.Thread(target=_end_with_front, args=(folder,), daemon=True).start()
        try:
            _run(channel)
            status = 0
        except SamewiseError as error:
            channel.send(messages.Failed(str(error)))
        except Exception as error:
            logger.exception("The scheduler has failed.")
            channel.send(messages.Failed(f"{type(error).__name__}: {error}"))
    sys.stdout.flush()
    os._exit(status)  # an orderly exit would wait for grammars, and spend a second unloading torch


def _run(channel: Channel) -> None:
    gc.disable()  # imports make many objects and no garbage
    # Imported here so that a failure reaches the front, which is resolving the arguments meanwhile.
    from samewise.executor import start_executor

    gc.freeze()
    gc.enable()
    publish(channel.receive_context())
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("samewise").setLevel(current().args.log_level.upper())
    with closing(start_executor(current())) as runner:
        scheduler = Scheduler(current(), runner)
        _warm_up(runner)
        gc.collect()
        gc.freeze()  # a full collection of all this would stall every stream
        channel.send(messages.Ready(scheduler.max_total_tokens))
        serve(scheduler, channel)


def _warm_up(runner: StepRunner) -> None:
    """A step on the null page, so that no request waits for kernels to load or be recorded."""
    null_page = bytes(4)
    runner.launch(StepPlan([Segment(0, [0], null_page, [Pick(0, Sampler())], null_page)]))
    runner.collect()


def _end_with_front(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
