"""Every kernel builds for each supported GPU, and fits that GPU's shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most for a block


def compile_for(sm, *workloads):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.triton.ahead_of_time", str(sm), *workloads]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["binary_bytes"] > 0
        assert kernel["shared_memory"] <= SHARED_KIB[sm] * 1024, kernel
        assert kernel["starts_early"] == kernel["waits"] == (sm >= 90), kernel
    return {kernel["name"] for kernel in kernels}


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
def test_the_main_kernels_compile(sm):
    assert compile_for(sm, "product", "attention") == {"_matmul", "_attend", "_merge_spans"}


@pytest.mark.slow
@pytest.mark.parametrize("sm", SHARED_KIB)
def test_every_kernel_compiles_with_every_tile(sm):
    sources = "".join(path.read_text() for path in (ROOT / "samewise/ops/triton").glob("*.py"))
    assert compile_for(sm) == set(re.findall(r"\blaunch\(\s*(_\w+)", sources))


@pytest.mark.slow
def test_whole_models_compile():
    """The interpreter accepts what the compiler does not, such as a variable that changes type."""
    families = "qwen3_5_moe", "nemotron_h", "lfm2", "deepseek_v3", "gemma4", "gpt_oss"
    assert {"_scan", "_convolve", "_sort", "_insert", "_attend"} <= compile_for(90, *families)
