"""A hybrid model in the shape of Qwen3.5-0.8B: speed, the recurrence's share, and state reuse."""

import time
from array import array

from benchmarks.families import context_for, measure, start, token_times, tokens
from samewise.contracts.plan import Commit, Pick, Sampler, Segment, StepPlan
from samewise.executor import start_executor

SHAPE = "qwen3.5-0.8b"
HISTORY, NEXT_TURN = 2000, 32


def first_token_times(engine):
    """Of one prompt: with its first `HISTORY` tokens seen before, and cold."""
    history, turn = tokens(HISTORY), tokens(NEXT_TURN)
    token_times(engine, history, 8)
    (cached,) = token_times(engine, history + turn, 1)
    engine.flush_cache()
    (cold,) = token_times(engine, history + turn, 1)
    return cached, cold


def recurrent_share():
    """A commit runs only a step's convolutions and recurrences, with their inputs out of cache."""
    context = context_for(SHAPE)
    executor, rows = start_executor(context), context.args.chunked_prefill_size
    pages, saves = array("i", range(1, rows // 16 + 1)).tobytes(), [(rows - 1, 1)]
    segment = Segment(0, tokens(rows), pages, [Pick(rows - 1, Sampler())], state_saves=saves)

    def step(commit_follows):
        began = time.perf_counter()
        executor.launch(StepPlan([segment], commit_follows=commit_follows))
        executor.collect()
        if commit_follows:
            began = time.perf_counter()
            executor.commit([Commit(0, 0, 0, saves)])
        return time.perf_counter() - began

    whole, recurrent = (min(step(commit) for _ in range(2)) for commit in (False, True))
    executor.close()
    return recurrent / whole


if __name__ == "__main__":
    with start(SHAPE) as engine:
        measure(engine, SHAPE)
        cached, cold = first_token_times(engine)
    print(
        f"  first token of {HISTORY} + {NEXT_TURN}: {cached * 1e3:.0f} ms cached,"
        f" {cold * 1e3:.0f} ms cold, {cold / cached:.0f} times sooner"
    )
    print(f"  recurrence and convolution: {recurrent_share():.0%} of a prefill step")
