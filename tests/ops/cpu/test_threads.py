"""The thread pool, also with far more threads than cores."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from samewise.ops.cpu.arguments import Bytes, Longs
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.launcher import Launcher


class Relay(NamedTuple):
    items: int
    runs: Longs  # how often each item ran, in any call
    before: Longs
    after: Longs


def plan(a: Relay, threads: int) -> int:
    return a.items


def relay(a: Relay, item: int, scratch: Bytes) -> None:
    a.runs[item] += 1
    a.after[item] = a.before[a.items - 1 - item] + 1  # which another thread wrote


RELAY = Kernel(plan, relay)
CALLS = 200


def run_relays(threads, items, replays):
    launcher, (runs, *tables) = Launcher(threads), torch.zeros(3, 1000, dtype=torch.int64)

    def record():
        for call in range(CALLS):
            launcher.launch(RELAY, Relay(items, runs, tables[call % 2], tables[1 - call % 2]))
            launcher.launch(RELAY, Relay(call % 3, spare, spare, spare))

    spare = torch.zeros(2, dtype=torch.int64)
    program = launcher.record(record, torch.ones(1, dtype=torch.int32), "body")
    for _ in range(replays):
        program.run()
    wanted = [CALLS * replays] * items + [0] * (1000 - items)
    assert runs.tolist() == tables[0].tolist() == wanted


@pytest.mark.parametrize("threads", [1, 2, 3, 24])
@pytest.mark.parametrize("items", [1, 5, 997])
def test_each_item_runs_once_and_calls_run_in_order(threads, items):
    run_relays(threads, items, replays=10)


def test_python_threads_can_share_a_pool():
    Launcher(2)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_relays, [2] * 3, [100] * 3, [20] * 3))


def test_idle_threads_sleep():
    def cpu_seconds_while_sleeping():
        before = time.process_time()
        time.sleep(0.3)
        return time.process_time() - before

    run_relays(4, 997, replays=1)
    # They first yield a number of times, which takes long on a busy machine.
    assert any(cpu_seconds_while_sleeping() < 0.03 for _ in range(50))
