"""A rank other than 0: `python -m samewise.executor.follow FOLDER RANK`."""

import os
import shutil
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import msgspec

from samewise.args import Context, current, publish
from samewise.contracts.errors import ConfigError, SamewiseError
from samewise.contracts.plan import Commit, StepPlan
from samewise.executor.group import Group
from samewise.executor.start import build_executor


def follow(folder: Path, rank: int) -> None:
    own = msgspec.msgpack.decode((folder / "context").read_bytes(), type=Context)
    group = Group(own.args, rank, folder)
    group.watch(_on_leader_loss)
    publish(adopt(msgspec.msgpack.decode(group.receive(), type=Context), own))
    executor = build_executor(current(), rank, group.mailbox)

    in_flight = False
    while True:
        call, argument = msgspec.msgpack.decode(group.receive(), type=tuple[str, msgspec.Raw])
        if call == "close":
            return
        if call == "commit":
            executor.commit(msgspec.msgpack.decode(argument, type=list[Commit]))
        elif call == "propose":
            executor.propose(msgspec.msgpack.decode(argument, type=StepPlan))
        else:
            executor.launch(msgspec.msgpack.decode(argument, type=StepPlan))
            if in_flight:  # stay one step behind, as an overlapping scheduler does
                executor.collect()
            in_flight = True


def adopt(leader: Context, own: Context) -> Context:
    """Rank 0's arguments, with this machine's files and cores."""

    def identity(context: Context) -> list[object]:
        return [context.args.dtype, context.model.raw, context.draft and context.draft.raw]

    if identity(leader) != identity(own):
        raise ConfigError("This node was given another model, draft or dtype than node 0.")
    local = {name: getattr(own.args, name) for name in ("tokenizer_path", "threads", "node_rank")}
    return msgspec.structs.replace(own, args=replace(leader.args, **local), sources=leader.sources)


def _on_leader_loss(_: int) -> None:
    time.sleep(1)  # an orderly "close" may still be on its way
    _exit("Rank 0 has ended.")


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _exit(fault: str | None) -> NoReturn:
    if fault:
        print(f"Rank {sys.argv[2]}: {fault}", file=sys.stderr, flush=True)
        time.sleep(0.5)  # if the parent's death is the cause, `_exit_with_parent` must clean up
    os._exit(1 if fault else 0)  # an orderly exit would wait for the threads that watch peers


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(Path(sys.argv[1]),), daemon=True).start()
    try:
        follow(Path(sys.argv[1]), int(sys.argv[2]))
    except (SamewiseError, RuntimeError) as error:
        _exit(str(error))
    _exit(None)
