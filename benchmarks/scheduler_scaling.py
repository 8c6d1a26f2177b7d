"""The scheduler's own time and memory, with a runner that computes nothing.

python -m benchmarks.scheduler_scaling
"""

import random
import time
import tracemalloc
from collections import deque
from itertools import count, cycle, islice

from samewise.args import Context, ModelConfig, ServerArgs
from samewise.contracts.cache import CacheLayout
from samewise.contracts.messages import Generate, Sampling
from samewise.contracts.plan import StepResult
from samewise.contracts.platform import Platform
from samewise.scheduler import Scheduler

VOCABULARY = range(50_000)
# Zipf's law, so that n-grams match about as often as in text.
TEXT = random.Random(0).choices(VOCABULARY, [1 / (1 + rank) for rank in VOCABULARY], k=1_000_003)
LAYOUTS = {
    "dense": CacheLayout(16, 60_000),
    "hybrid": CacheLayout(16, 60_000, state_slots=2048),
    "window": CacheLayout(16, 60_000, window=512, window_pages=30_000),
}


class IdleRunner:
    """Its clock runs as a GPU's would, which is what the choice of drafts depends on."""

    def __init__(self, layout):
        self.layout, self.now = layout, 0.0
        self._plans, self._tokens = deque(), cycle(TEXT[::-7])

    def launch(self, plan):
        self._plans.append(plan)
        self.now += 0.0002

    def collect(self):
        segments = self._plans.popleft().segments
        picks = sum([len(segment.picks) for segment in segments])
        self.now += 0.001 + 0.000015 * sum([len(segment.tokens) for segment in segments])
        return StepResult(list(islice(self._tokens, picks)), [-1.0] * picks, {})

    def commit(self, commits):
        pass


class Load:
    def __init__(self, kind, drafter="NGRAM"):
        args = ServerArgs(
            model_path="none",
            tokenizer_path="none",
            context_length=500_000,
            chunked_prefill_size=8192,
            max_running_requests=256,
            disable_overlap_schedule=False,
            mamba_radix_cache_strategy="extra_buffer",
            speculative_algorithm=drafter,
            speculative_num_draft_tokens=16,
        )
        model = ModelConfig(folder="", architecture="", config={}, raw={})
        context = Context(args=args, sources={}, platform=Platform(), model=model)
        runner = IdleRunner(LAYOUTS[kind])
        self.scheduler = Scheduler(context, runner, clock=lambda: runner.now)
        self._ids, self._random = count(), random.Random(1)

    def add(self, requests, prompt, output, shared=0, **sampling):
        for request_id in islice(self._ids, requests):
            start = self._random.randrange(len(TEXT) - prompt)
            tokens = TEXT[:shared] + TEXT[start : start + prompt]
            settings = Sampling(max_new_tokens=output, **sampling)
            self.scheduler.add(Generate(id=request_id, prompt=tokens, sampling=settings))
        return self

    def finish(self):
        while self.scheduler.busy:
            self.scheduler.step()


def step_microseconds(requests, kind="dense", drafter="NONE", **sampling):
    steps = 64 if requests > 16 else 1024
    scheduler = Load(kind, drafter).add(requests, 500, 2000, **sampling).scheduler
    for _ in range(32):
        scheduler.step()
    began = time.process_time()
    for _ in range(steps):
        scheduler.step()
    return (time.process_time() - began) / steps * 1e6


def measure(kind, workload):
    """Seconds, and then peak megabytes in a second run, since tracing slows it."""
    load = Load(kind)
    began = time.process_time()
    load.add(**workload).finish()
    seconds = time.process_time() - began
    load = Load(kind)
    tracemalloc.start()
    load.add(**workload).finish()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


STEPS = {
    "dense": {},
    "dense, n-grams": {"drafter": "NGRAM"},
    "dense, penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "hybrid": {"kind": "hybrid"},
    "window": {"kind": "window"},
}
GROWTH = {
    "requests": lambda n: {"requests": 256 * n, "prompt": 20, "output": 8, "shared": 200},
    "prompt length": lambda n: {"requests": 2, "prompt": 16_000 * n, "output": 16},
    "cached prefixes": lambda n: {"requests": 1000 * n, "prompt": 40, "output": 1},
}


def main():
    print(f"{'Microseconds a decode step':28}{'1 request':>12}{'16':>8}{'256':>8}")
    for name, case in STEPS.items():
        one, some, many = (step_microseconds(requests, **case) for requests in (1, 16, 256))
        print(f"{name:28}{one:12.0f}{some:8.0f}{many:8.0f}")
    print(f"\n{'Usual, then ten times':28}{'ms':>8}{'ms':>8}{'MB':>8}{'MB':>8}")
    for name, workload in GROWTH.items():
        for kind in LAYOUTS:
            (seconds, memory), (more_seconds, more_memory) = (
                measure(kind, workload(scale)) for scale in (1, 10)
            )
            times = f"{seconds * 1e3:8.0f}{more_seconds * 1e3:8.0f}"
            print(f"{f'{name}, {kind}':28}{times}{memory:8.1f}{more_memory:8.1f}")


if __name__ == "__main__":
    main()
