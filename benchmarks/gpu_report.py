"""Check and time the GPU back ends, offline and on random weights.

    python -m benchmarks.gpu_report [--output report.json] [PART...]

Each part runs in its own process, so a failure costs only that part, and the JSON file is rewritten
after each. Naming parts also reaches those in `EXTRA_RUNS`. Speculation is off throughout.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.shapes import shape_folder

ROOT = Path(__file__).parents[1]
COMMON = {
    "device": "cuda",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "speculative_algorithm": "NONE",
}
FAST = {"attention_backend": "triton", "enable_deterministic_inference": False}
FLASHINFER = {"attention_backend": "flashinfer"}
ALL, ALONE, MANY = ("decode", "prefill", "promise", "many"), ("decode", "prefill"), ("many",)
CHECKED = (*ALONE, "promise")
# Shape, flags and measures. "1b-warm" finds the kernels that "1b" compiled.
RUNS = {
    "1b": ("llama-3.2-1b", {}, ALL),
    "1b-warm": ("llama-3.2-1b", {}, ()),
    "1b-fast": ("llama-3.2-1b", FAST, MANY),
    "1b-flashinfer": ("llama-3.2-1b", FLASHINFER, MANY),
    "8b": ("qwen3-8b", {}, ALL),
    "8b-fast": ("qwen3-8b", FAST, MANY),
    "8b-flashinfer": ("qwen3-8b", FLASHINFER, MANY),
}
EXTRA_RUNS = {
    "hybrid": ("qwen3.5-0.8b", {}, CHECKED),
    "experts": ("qwen3-30b-a3b", {}, CHECKED),
    "latent": ("mla-3b", {}, CHECKED),
    "latent-flashinfer": ("mla-3b", FLASHINFER, ALONE),
    "windows": ("gemma-3-1b", {}, CHECKED),
    "8b-fp8": ("qwen3-8b", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, CHECKED),
    "8b-int8": ("qwen3-8b", {"quantization": "int8"}, CHECKED),
    "8b-int4": ("qwen3-8b", {"quantization": "int4"}, CHECKED),
}
PROMPT_TOKENS = 4096


def limits():
    import torch
    import triton
    from triton.testing import do_bench

    source = torch.randn(1 << 29, device="cuda")
    target, square = torch.empty_like(source), source[: 8192**2].view(8192, 8192).bfloat16()
    copy, product = (
        do_bench(work, warmup=5, rep=20, return_mode="median") / 1000
        for work in (lambda: target.copy_(source), lambda: square @ square)
    )
    yield "gpu", torch.cuda.get_device_name()
    yield "versions", f"torch {torch.__version__}, Triton {triton.__version__}"
    yield "bytes_per_second", 2 * source.nbytes / copy
    yield "flops", 2 * 8192**3 / product


def tests():
    """Parity and invariance of each op, and the promise on tiny models."""
    command = [sys.executable, "-m", "pytest", "tests/ops", "tests/models/test_families.py"]
    command += ["-q", "-rfE", "--tb=no", "-m", "not slow", "-n", str(min(psutil.cpu_count(), 12))]
    ops = "(triton or flashinfer) and not compilation"
    families = "depends and bfloat16 and (qwen3_5_moe or deepseek_v3 or gpt_oss)"
    done = subprocess.run([*command, "-k", f"{ops} or {families}"], cwd=ROOT, capture_output=True)
    lines = done.stdout.decode().splitlines()
    yield "summary", lines[-1] if lines else "pytest did not start"
    yield "failed", [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    if done.returncode:
        sys.exit(f"pytest ended with status {done.returncode}. {done.stderr.decode()}")


CHECKS = {"limits": limits, "tests": tests}


class Run:
    def __init__(self, shape, flags):
        from samewise import Engine

        self.shape, self.flags, self.random = shape, flags, random.Random(0)
        self.engine = Engine(str(shape_folder(shape)), **COMMON | flags)

    def prompt(self, length):
        return [self.random.randrange(10, 30_000) for _ in range(length)]

    def generate(self, prompts, lengths, **options):
        settings = {"temperature": 1.0, "ignore_eos": True, "sampling_seed": 1}
        settings = [settings | {"max_new_tokens": length} for length in lengths]
        results = self.engine.generate(input_ids=prompts, sampling_params=settings, **options)
        assert [len(result["output_ids"]) for result in results] == lengths
        return results

    def seconds(self, prompt_lengths, lengths):
        prompts, began = [self.prompt(n) for n in prompt_lengths], time.perf_counter()
        self.generate(prompts, lengths)
        return time.perf_counter() - began

    def parameters(self):
        from benchmarks.families import active_parameters  # its imports would delay the first token

        return active_parameters(self.shape)

    def decode(self):
        first, whole = (min(self.seconds([128], [n]) for _ in range(2)) for n in (1, 257))
        yield "decode_tokens_per_second", 256 / (whole - first)
        if "quantization" not in self.flags:
            yield "decode_bytes_per_second", 2 * sum(self.parameters()) * 256 / (whole - first)

    def prefill(self):
        """Only the weights' products count as work, though the time includes attention."""
        seconds = sorted(self.seconds([PROMPT_TOKENS], [1]) for _ in range(4))[1]
        weights, _ = self.parameters()
        yield "prefill_tokens_per_second", PROMPT_TOKENS / seconds
        yield "prefill_flops", 2 * weights * PROMPT_TOKENS / seconds

    def promise(self):
        """Logprobs that differ from those of the request alone. Long prompts run outside graphs."""

        def answers(prompts, lengths):
            results = self.generate(prompts, lengths, return_logprob=True)
            cached = sum(result["meta_info"]["cached_tokens"] for result in results)
            return [result["meta_info"]["output_token_logprobs"] for result in results], cached

        prompts = [self.prompt(length) for length in (5, 70, 300, 900, 5000)]
        alone = [row for prompt in prompts for row in answers([prompt], [32])[0][0]]
        crowd = [self.prompt(self.random.randint(1, 60)) for _ in range(200)]
        lengths = [32] * len(prompts) + [self.random.randint(1, 32) for _ in crowd]
        self.engine.flush_cache()
        for name in ("batched", "cached"):
            together, cached = answers(prompts + crowd, lengths)
            assert (cached > 5000) == (name == "cached")
            rows = [row for answer in together[: len(prompts)] for row in answer]
            yield f"changed_{name}", sum(a != b for a, b in zip(alone, rows, strict=True))

    def many(self):
        """256 requests at once, of 100 to 1,024 tokens in and out."""
        for rows in range(256, PROMPT_TOKENS + 1, 64):  # every size of step has run once
            self.seconds([rows], [1])
        self.seconds([4] * 256, [1 + i // 4 for i in range(252)] + [66, 67, 68, 69])
        lengths = random.Random(1)
        inputs, outputs = ([lengths.randint(100, 1024) for _ in range(256)] for _ in range(2))
        yield "many_tokens_per_second", sum(outputs) / self.seconds(inputs, outputs)


def figures(part):
    if part in CHECKS:
        yield from CHECKS[part]()
        return
    shape, flags, measures = (RUNS | EXTRA_RUNS)[part]
    run = Run(shape, flags)
    with run.engine:
        run.seconds([16], [1])
        yield "first_token_seconds", time.time() - psutil.Process().create_time()
        for measure in measures:
            yield from getattr(run, measure)()


def run_part(part, timeout):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--child", part]
    began = time.perf_counter()
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=timeout)
        output, error = done.stdout, done.returncode and done.stderr.decode()[-3000:]
    except subprocess.TimeoutExpired as expired:
        output, error = expired.stdout or b"", f"not done after {timeout} s"
    found = dict(json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    return found | {"seconds": time.perf_counter() - began} | ({"error": error} if error else {})


def add_shares(report, part):
    found, measured = report[part], report.get("limits", {})
    for name, limit in (("decode", "bytes_per_second"), ("prefill", "flops")):
        if f"{name}_{limit}" in found and limit in measured:
            found[f"{name}_share"] = found[f"{name}_{limit}"] / measured[limit]
    exact = report.get(part.partition("-")[0], {}).get("many_tokens_per_second")
    if "-" in part and exact and "many_tokens_per_second" in found:
        found["cost_of_determinism"] = found["many_tokens_per_second"] / exact - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*CHECKS, *RUNS])
    parser.add_argument("--output", type=Path, default=Path("gpu_report.json"))
    parser.add_argument("--timeout", type=int, default=240, help="seconds for one part")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        for figure in figures(arguments.child):
            print(json.dumps(figure), flush=True)
        return
    if unknown := set(arguments.parts) - {*CHECKS, *RUNS, *EXTRA_RUNS}:
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    report = {}
    for part in arguments.parts:
        report[part] = run_part(part, arguments.timeout)
        add_shares(report, part)
        arguments.output.write_text(json.dumps(report, indent=2))
        print(part, flush=True)
        for name, value in report[part].items():
            print(f"  {name}: {f'{value:.4g}' if isinstance(value, float) else value}", flush=True)
    sys.exit(any("error" in found for found in report.values()))


if __name__ == "__main__":
    main()
