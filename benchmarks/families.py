"""One-user decode and prefill through the Engine, on random weights, against this CPU's limits.

python -m benchmarks.families mamba-1b mla-3b gemma-3-1b
"""

import argparse
import math
import random
import statistics
import time
from typing import NamedTuple

from benchmarks import limits
from benchmarks.roofline import WEIGHT_BYTES
from benchmarks.shapes import SHAPES, shape_folder
from samewise import Engine
from samewise.args import ServerArgs, resolve
from samewise.models import list_modules

FLAGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "device": "cpu",
    "speculative_algorithm": "NONE",
    "max_total_tokens": 16384,
}
PROMPT_TOKENS = 2048


class Speed(NamedTuple):
    decode_bytes_per_s: float
    prefill_flops: float


def context_for(shape):
    return resolve(ServerArgs(model_path=str(shape_folder(shape)), **FLAGS))


def start(shape, **flags):
    return Engine(str(shape_folder(shape)), **FLAGS | flags)


def tokens(count):
    return random.choices(range(10, 30000), k=count)


def token_times(engine, prompt, count):
    """When each token arrived, in seconds from the request."""
    settings = {"max_new_tokens": count, "ignore_eos": True, "sampling_seed": 0}
    began, times = time.perf_counter(), []
    for chunk in engine.generate(input_ids=prompt, sampling_params=settings, stream=True):
        times += [time.perf_counter() - began] * (len(chunk["output_ids"]) - len(times))
    return times


def active_parameters(shape):
    """The matrix elements that a token passes through: in the layers, and in the head."""
    model, layers, head = context_for(shape).model, 0, 0
    for module in list_modules(model):
        if module.role == "expert":
            layers += model.config["num_experts_per_tok"] * math.prod(module.shape[1:])
        elif module.role == "head":
            head += math.prod(module.shape)
        elif module.role != "embedding":
            layers += math.prod(module.shape)
    return layers, head


def measure(engine, shape):
    """Print and return the speed. Only weights count: attention and states are overhead."""
    layers, head = active_parameters(shape)
    token_times(engine, tokens(PROMPT_TOKENS), 2)
    before = limits.measure()
    times = token_times(engine, tokens(32), 49)
    decode = 16 / statistics.median(times[at + 16] - times[at] for at in (0, 16, 32))
    long = token_times(engine, tokens(PROMPT_TOKENS), 17)
    limit = limits.Limits(*map(max, before, limits.measure()))  # on a shared host they drift
    prefill = PROMPT_TOKENS / long[0]
    speed = Speed(WEIGHT_BYTES["bfloat16"] * (layers + head) * decode, 2 * layers * prefill)
    print(
        f"{shape}, {(layers + head) / 1e9:.2f} billion active parameters\n"
        f"  decode: {decode:.1f} tokens/s, {speed.decode_bytes_per_s / limit.read_bytes_per_s:.0%}"
        f" of {limit.read_bytes_per_s / 1e9:.0f} GB/s;"
        f" {16 / (long[-1] - long[0]):.1f} tokens/s after {PROMPT_TOKENS} tokens\n"
        f"  prefill of {PROMPT_TOKENS}: {prefill:.0f} tokens/s,"
        f" {speed.prefill_flops / 1e9:.0f} GFLOP/s,"
        f" {speed.prefill_flops / limit.bfloat16_flops:.0%} of the peak",
        flush=True,
    )
    return speed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    for shape in parser.parse_args().shapes:
        with start(shape) as engine:
            measure(engine, shape)
