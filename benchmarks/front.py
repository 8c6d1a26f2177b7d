"""What a streamed token costs the front: python -m benchmarks.front

The real server runs on one core, with a stand-in scheduler that gives each stream one token a step
at a fixed pace. The stand-in and the clients run on another core.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from pathlib import Path

import psutil

from tests.serving import SMOL, Server

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": "now"}}]
# name: (path, body, streams, milliseconds a step, tokens a stream)
WORKLOADS = {
    "completions": ("/v1/completions", {"prompt": "Hello"}, 64, 2, 500),
    "chat": ("/v1/chat/completions", CHAT, 64, 2, 500),
    "chat_tools_stops": (
        "/v1/chat/completions",
        CHAT | {"tools": TOOLS, "stop": ["\n\nUser:", "the end of it", "### Next"]},
        *(64, 2, 500),
    ),
    "one_user": ("/v1/chat/completions", CHAT, 1, 4, 250),
}
# The child's command ends in its folder, and the seed of a request is its pace.
SCHEDULER = """
import itertools, random, sys, threading, time
from pathlib import Path
from samewise.contracts.messages import Finish, Generate, Progress, Ready, Shutdown, StepOutput
from samewise.scheduler.process import Channel, _end_with_front

folder = Path(sys.argv[1])
threading.Thread(target=_end_with_front, args=(folder,), daemon=True).start()
channel = Channel(folder)
channel.receive_context()
channel.send(Ready(8192))
tokens, left, due = itertools.cycle(random.Random(0).choices(range(300, 9000), k=9973)), {}, 0
while True:
    for command in channel.receive(0 if left else None):
        if isinstance(command, Shutdown):
            sys.exit()
        if isinstance(command, Generate):
            left[command.id], pace = command.sampling.max_new_tokens, command.sampling.seed / 1000
    left = {id: count - 1 for id, count in left.items()}
    ends = {id: Finish(reason="length") for id, count in left.items() if not count}
    channel.send(StepOutput([Progress(id, [next(tokens)], finish=ends.get(id)) for id in left]))
    left = {id: count for id, count in left.items() if count}
    due = max(due + pace, time.monotonic())
    time.sleep(max(due - time.monotonic(), 0))
"""


class FrontAlone(Server):
    MAIN = (
        "-c",
        "from samewise.cli import main; from samewise.engine import transport;"
        f"transport.COMMAND[1:] = ['-c', {SCHEDULER!r}]; main()",
    )


async def count_chunks(port: int, path: str, body: dict) -> int:
    content = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    response = await reader.read()
    writer.close()
    assert b'"finish_reason":"length"' in response, response[-300:]
    return response.count(b"data: {")


def processor_seconds(process: psutil.Process) -> float:
    """To the nanosecond, which `cpu_times` is not."""
    paths = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


async def measure(server: Server, path: str, body: dict, streams: int, pace: int, length: int):
    body = body | {"stream": True, "max_tokens": length, "seed": pace}
    port = server.http.base_url.port
    await count_chunks(port, path, body | {"max_tokens": 3000, "seed": 0})
    used, began = processor_seconds(server.process), time.perf_counter()
    chunks = await asyncio.gather(*(count_chunks(port, path, body) for _ in range(streams)))
    seconds, used = time.perf_counter() - began, processor_seconds(server.process) - used
    tokens = streams * length
    return {
        "offered_tokens_per_s": streams * 1000 // pace,
        "tokens_per_s": round(tokens / seconds),
        "tokens_per_chunk": round(tokens / sum(chunks), 2),
        "processor_us_per_token": round(used / tokens * 1e6, 1),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [first])
    with FrontAlone(SMOL) as server:
        for pid in (0, *(thread.id for thread in server.scheduler.threads())):
            os.sched_setaffinity(pid, others or [first])
        for name, workload in WORKLOADS.items():
            print(name, json.dumps(asyncio.run(measure(server, *workload))))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
