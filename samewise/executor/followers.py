"""Starts, watches and ends the processes of this machine's ranks, other than rank 0."""

import logging
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from samewise.args import Context
from samewise.contracts.errors import EngineDeadError

logger = logging.getLogger(__name__)

# -P: a script in the working folder must not shadow one of the child's imports.
_COMMAND = [sys.executable, "-P", "-m", "samewise.executor.follow"]


class Followers:
    def __init__(self, context: Context, on_exit: Callable[[int], None]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="samewise-ranks-")
        self.folder = Path(self._folder.name)
        (self.folder / "context").write_bytes(msgspec.msgpack.encode(context))
        args = context.args
        each = args.tp_size // args.nnodes
        self.processes = {
            rank: subprocess.Popen(
                [*_COMMAND, str(self.folder), str(rank)],
                stdin=subprocess.PIPE,  # it closes when this process ends, however that happens
                process_group=0,  # Ctrl-C is for the front, which ends the others in order
            )
            for rank in range(max(1, args.node_rank * each), (args.node_rank + 1) * each)
        }

        def watch(rank: int) -> None:
            self.processes[rank].wait()
            on_exit(rank)

        for rank in self.processes:
            threading.Thread(target=watch, args=(rank,), daemon=True).start()

    def end(self) -> None:
        for process in self.processes.values():
            process.kill()  # a follower holds nothing worth saving, and may be hung
            process.communicate()
        self._folder.cleanup()


def serve_node(context: Context) -> None:
    """Run the ranks of a node other than the first, until rank 0 stops."""
    exits: queue.SimpleQueue[int] = queue.SimpleQueue()
    followers = Followers(context, on_exit=exits.put)
    logger.info("Node %d runs ranks %s.", context.args.node_rank, list(followers.processes))
    try:
        rank = exits.get()
        if followers.processes[rank].returncode != 0:
            raise EngineDeadError(f"Tensor-parallel rank {rank} has ended, so this node stops.")
    finally:
        followers.end()
