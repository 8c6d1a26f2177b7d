"""The gaps in one stream while a long prompt is read beside it, at default settings.

python -m benchmarks.stream_gaps [--model M] [--tokens N]
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from samewise import Engine


def read_prompt(engine, tokens, seed):
    prompt = random.Random(seed).choices(range(100, 20_000), k=tokens)
    began = time.perf_counter()
    engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1})
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    options = parser.parse_args()
    with Engine(options.model) as engine, ThreadPoolExecutor() as threads:
        read_prompt(engine, 600, seed=0)
        alone = read_prompt(engine, options.tokens, seed=1)
        sampling = {"max_new_tokens": 2000, "ignore_eos": True}
        stream = engine.generate("Once upon a time", sampling_params=sampling, stream=True)
        next(stream)
        times, beside = (
            [time.perf_counter()],
            threads.submit(read_prompt, engine, options.tokens, 2),
        )
        for _ in stream:
            times.append(time.perf_counter())
            if beside.done():
                break
        longest = max(after - before for before, after in pairwise(times))
        print(f"Prompt tokens/s alone: {options.tokens / alone:.0f}")
        print(f"Prompt tokens/s beside a stream: {options.tokens / beside.result():.0f}")
        print(f"The stream's longest gap: {longest * 1000:.0f} ms")


if __name__ == "__main__":
    main()
