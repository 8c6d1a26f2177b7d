"""The scheduler process, and the sockets that reach it."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import zmq

from samewise.args import Context
from samewise.contracts.errors import ConfigError
from samewise.contracts.messages import Command, Event, Failed, Shutdown

# -P: a script in the working folder must not shadow one of the child's imports.
COMMAND = [sys.executable, "-P", "-m", "samewise.scheduler"]
_EXIT_SECONDS = 5
_LAST_WORDS_MS = 100
# Plain ints: pyzmq's flag enums cost more than receiving a message does.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class SchedulerProcess:
    """Starts the child at once, so that its imports overlap ours."""

    def __init__(self) -> None:
        self._folder = _socket_folder()
        # The end of its input tells the child that we died. In its own group it misses the
        # terminal's Ctrl-C, so that we can drain first.
        self._process = subprocess.Popen(
            [*COMMAND, self._folder], stdin=subprocess.PIPE, process_group=0
        )
        self.pid = self._process.pid
        self._zmq = zmq.Context()
        self._zmq.setsockopt(zmq.SNDHWM, 0)
        self._zmq.setsockopt(zmq.RCVHWM, 0)
        self._events = self._zmq.socket(zmq.PULL)
        self._events.bind(f"ipc://{self._folder}/events")
        self._commands = self._zmq.socket(zmq.PUSH)
        self._commands.setsockopt(zmq.RECONNECT_IVL, 20)
        self._commands.connect(f"ipc://{self._folder}/commands")
        self._decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        self._loop: asyncio.AbstractEventLoop | None = None

    def send(self, message: Context | Sequence[Command]) -> None:
        self._commands.send(msgspec.msgpack.encode(message))

    def listen(self, handle: Callable[[Event], None]) -> None:
        """Call `handle` on the running loop with each event, and with Failed when it exits."""
        loop = self._loop = asyncio.get_running_loop()

        def receive() -> None:
            # The descriptor signals edges only, so each wake-up must empty the socket.
            while self._events.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
                handle(self._decoder.decode(self._events.recv()))

        def report_exit(code: int) -> None:
            if not self._events.closed:
                self._events.poll(_LAST_WORDS_MS)
                receive()
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                handle(Failed(f"the scheduler process {how}"))

        def watch() -> None:
            code = self._process.wait()
            with contextlib.suppress(RuntimeError):  # the loop has closed already
                loop.call_soon_threadsafe(report_exit, code)

        loop.add_reader(self._events.fileno(), receive)
        loop.call_soon(receive)
        threading.Thread(target=watch, name="samewise-watch", daemon=True).start()

    def close(self, gracefully: bool) -> None:
        """End the child and wait for it. One that is still loading cannot hear a request."""
        if self._events.closed:
            return
        if self._loop is not None:
            self._loop.remove_reader(self._events.fileno())
        if gracefully:
            self.send([Shutdown()])
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.communicate()
        self._zmq.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)


def _socket_folder() -> str:
    folder = tempfile.mkdtemp(prefix="samewise-")
    if len(os.fsencode(f"{folder}/commands")) > zmq.IPC_PATH_MAX_LEN:
        Path(folder).rmdir()
        raise ConfigError(f"{folder} is too long a path for a socket. Set TMPDIR to a shorter one.")
    return folder
