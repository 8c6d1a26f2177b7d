"""Each feature through each interface, beside this CPU's limit: python -m benchmarks.interfaces

A figure is prompt and output tokens together over the time from the first request to the last
answer. Its share is the least time that the hardware allows for that work, over the time taken.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks import limits
from benchmarks.clients import CLIENTS, Request
from benchmarks.roofline import Roofline
from benchmarks.shapes import DEFAULT_MODEL, SMALL_MODEL, locate
from samewise.contracts.schemes import SCHEMES

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
QUIET = {"TQDM_DISABLE": "1"}
DIGITS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 99}
TOOL = {"name": "count", "parameters": {"properties": {"digits": DIGITS}, "required": ["digits"]}}

# Name: requests at once, prompt tokens, output tokens, and the request's other fields.
ONE, FEW, PROMPT = (1, 10, 48, {}), (12, 40, 24, {}), (1, 1100, 1, {})
BASIC = {"1 request": ONE, "12 requests": FEW, "long prompt": PROMPT}
OPTIONS = {
    "greedy": {"temperature": 0},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
    "logit bias": {"logit_bias": {str(token): -5 for token in range(1000, 1300)}},
    "stop strings": {"stop": ["\n\nUser asks:", "###END###"]},
    "20 logprobs": {"logprobs": 20},
    "regex": {"regex": "[a-z ]{2000}"},
    "schema": {"json_schema": DIGITS},
    "tools": {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
}
FEATURES = {name: (6, 20, 72, fields) for name, fields in OPTIONS.items()} | {
    "echo": (2, 700, 1, {"echo": True, "logprobs": 1}),
    "adaptive n-grams": (1, 200, 96, {"speculative_num_draft_tokens": None}),
}
SIZES = {"1 request": (1, 10, 200, {}), "48 requests": (48, 30, 40, {})} | {
    "256 requests": (256, 10, 24, {}),
    "16,000 tokens": (1, 16000, 16, {}),
}
LONG = {"json_model_override_args": '{"max_position_embeddings": 16384}'}

# Name: model or shape, flags, environment, workloads.
SETUPS = {
    "features": (SMALL_MODEL, {}, {}, FEATURES),
    "sizes": (SMALL_MODEL, LONG, {}, SIZES),
    "bfloat16": (DEFAULT_MODEL, {}, {}, BASIC),
    "float32": (DEFAULT_MODEL, {"dtype": "float32"}, {}, BASIC),
    "avx2": (DEFAULT_MODEL, {}, AVX2, BASIC),
    "avx2 int8": (DEFAULT_MODEL, {"quantization": "int8"}, AVX2, BASIC),
    "fp8 cache": (DEFAULT_MODEL, {"kv_cache_dtype": "fp8_e4m3"}, {}, BASIC),
    **{scheme: (DEFAULT_MODEL, {"quantization": scheme}, {}, BASIC) for scheme in SCHEMES},
    **{
        shape: (shape, {}, {}, BASIC)
        for shape in ("qwen3.5-0.8b", "mamba-1b", "gemma-3-1b", "experts-3b", "mla-3b", "qwen3-4b")
    },
}


def requests_for(count, prompt_tokens, output_tokens, fields):
    fixed = {"temperature": 0.8, "ignore_eos": True, "speculative_num_draft_tokens": 0}
    return [
        Request(random.choices(range(300, 20000), k=prompt_tokens), output_tokens, fixed | fields)
        for _ in range(count)
    ]


def run_setup(name, interfaces, only, repeats):
    model, flags, _, workloads = SETUPS[name]
    model, loading = locate(model)
    flags = flags | loading | {"device": "cpu"}
    roofline = Roofline(model, flags)
    workloads = {label: w for label, w in workloads.items() if re.search(only, f"{name}: {label}")}
    rows, measured = {label: {} for label in workloads}, []
    for interface in interfaces:
        with ExitStack() as stack:
            send = CLIENTS[interface](stack, model, flags)
            measured.append(limits.measure())
            send(requests_for(2, 70, 4, {}))  # compiles and records
            for label, workload in workloads.items():
                timings = [send(requests_for(*workload)) for _ in range(repeats)]
                rows[label][interface] = min(filter(None, timings), default=None)
    machine = limits.Limits(*map(max, limits.measure(), *measured))  # on a shared host they drift
    for label, timings in rows.items():
        cells = [describe(each, workloads[label], roofline, machine) for each in timings.values()]
        print("|", " | ".join([f"{name}: {label}", *cells]), "|", flush=True)


def describe(timing, workload, roofline, machine):
    if timing is None:
        return ""
    (seconds, computed, generated), (count, *_, fields) = timing, workload
    scored = bool(fields.get("echo"))
    least = roofline.seconds(machine, count, computed / count, generated / count, scored)
    return f"{(computed + generated) / seconds:,.0f} ({least / seconds:.0%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the rows' names")
    parser.add_argument("--interfaces", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--repeats", type=int, default=1, help="the best of so many runs counts")
    parser.add_argument("--setup", choices=SETUPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.setup:
        run_setup(options.setup, options.interfaces, options.only, options.repeats)
        sys.exit()
    began = time.perf_counter()
    print("| Tokens/s (share of the limit) |", " | ".join(options.interfaces), "|")
    print("|---" * (1 + len(options.interfaces)) + "|", flush=True)
    for name, (_, _, environment, workloads) in SETUPS.items():
        if any(re.search(options.only, f"{name}: {label}") for label in workloads):
            # A process each, because Numba reads its instruction set once.
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--setup", name]
            subprocess.run(command, env=os.environ | QUIET | environment, check=False)
    print(json.dumps(limits.measure()._asdict()), f"{time.perf_counter() - began:.0f} s")
