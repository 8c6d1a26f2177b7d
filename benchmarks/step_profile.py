"""Where a step's time goes on this CPU, kernel by kernel.

    python -m benchmarks.step_profile 1x1@4000 16x1@200 1x512@750 [--model NAME] [--set FLAG=VALUE]

`16x1@200` is a step of 16 requests that bring 1 row each, after 200 tokens of context.
"""

import argparse
import statistics
import time
from array import array
from collections import Counter
from typing import NamedTuple

import torch
from llvmlite import ir
from numba.types import int64

from benchmarks import limits
from benchmarks.roofline import Roofline
from benchmarks.shapes import DEFAULT_MODEL, locate
from samewise.args import ServerArgs, resolve
from samewise.contracts.plan import Pick, Sampler, Segment, StepPlan
from samewise.executor import start_executor
from samewise.ops.cpu.arguments import Bytes, Longs
from samewise.ops.cpu.compiler import Kernel
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.staging import Value, call, primitive

SAMPLER = Sampler(temperature=0.8, top_k=40, top_p=0.95)
_MAX_STAMPS = 1 << 16


class _Stamp(NamedTuple):
    ticks: Longs  # [0] is the time of the last stamp, and the others are totals
    index: int


@primitive
def _now():
    return Value(call("llvm.readcyclecounter", ir.IntType(64)), int64)


def _stamp(a: _Stamp, threads: int) -> int:
    now = _now()
    a.ticks[a.index] += now - a.ticks[0]
    a.ticks[0] = now
    return 0


def _nothing(a: _Stamp, item: int, scratch: Bytes) -> None:
    pass


class Stopwatch:
    """Follows each recorded kernel with one that reads the CPU's clock."""

    def __init__(self):
        self.ticks, self.labels = torch.zeros(_MAX_STAMPS, dtype=torch.int64), [""]
        launch, record, kernel = Launcher.launch, Launcher.record, Kernel(_stamp, _nothing)

        def stamp(launcher, label):
            launch(launcher, kernel, _Stamp(self.ticks, len(self.labels)))
            self.labels.append(label)

        def launch_and_stamp(launcher, kernel, arguments, *rest):
            launch(launcher, kernel, arguments, *rest)
            label = kernel.run.__name__.strip("_")
            if label == "product":
                label += f" {arguments.depth} to {arguments.width}"
            stamp(launcher, label)

        def stamp_and_record(launcher, function, *rest):
            return record(launcher, lambda: stamp(launcher, "Python") or function(), *rest)

        Launcher.launch, Launcher.record = launch_and_stamp, stamp_and_record

    def shares(self):
        """Each label's share of the time since the last call."""
        totals = Counter()
        for label, ticks in zip(self.labels[1:], self.ticks[1:].tolist(), strict=False):
            totals[label] += ticks
        self.ticks[1:] = 0
        return {label: ticks / totals.total() for label, ticks in totals.most_common() if ticks}


def plan_for(requests, rows, context):
    """Requests take pages in turn, as they do when they grow side by side."""
    count = -(-(context + rows) // 16)
    pages = [array("i", range(1 + i, 1 + count * requests, requests)) for i in range(requests)]
    tokens = [[1000 + 7 * i + 13 * row for row in range(rows)] for i in range(requests)]
    picks = [Pick(rows - 1, SAMPLER)]
    return StepPlan(
        [
            Segment(context, own, table.tobytes(), picks, table.tobytes(), -1, i, [(rows - 1, i)])
            for i, (own, table) in enumerate(zip(tokens, pages, strict=True), 1)
        ]
    )


def time_step(executor, plan):
    began = time.perf_counter()
    executor.launch(plan)
    executor.collect()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="A model or one of the shapes.")
    parser.add_argument("--set", action="append", default=[], metavar="FLAG=VALUE")
    parser.add_argument("--seconds", type=float, default=1.0, help="For each kind of step.")
    options = parser.parse_args()
    model, flags = locate(options.model)
    flags |= {"device": "cpu", **dict(pair.split("=", 1) for pair in options.set)}
    machine, roofline, stopwatch = limits.measure(), Roofline(model, flags), Stopwatch()
    executor = start_executor(resolve(ServerArgs(model_path=model, **flags)))
    for step in options.steps:
        requests, rows, context = map(int, step.replace("@", "x").split("x"))
        # Pages that were never written would all be the system's one page of zeros.
        for start in range(0, context, 16):
            time_step(executor, plan_for(requests, 1, start))
        plan = plan_for(requests, rows, context)
        turns = int(options.seconds / time_step(executor, plan)) + 2
        stopwatch.shares()
        seconds = statistics.median(time_step(executor, plan) for _ in range(turns))
        least = roofline.step_seconds(machine, requests, rows, context + rows / 2)
        print(f"{step}: {seconds * 1e3:.2f} ms, {least / seconds:.0%} of the limit")
        shares = stopwatch.shares().items()
        print("  " + ", ".join(f"{label} {share * seconds * 1e3:.2f}" for label, share in shares))
    print(machine)


if __name__ == "__main__":
    main()
