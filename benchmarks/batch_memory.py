"""Peak memory of `samewise batch` for a short and a long file: python -m benchmarks.batch_memory

The model is tiny and its pool is fixed, so that the prefix cache cannot differ. Each prompt has a
new word, which fills the tokenizer's cache of 10,000 words in each thread.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TINY = {"num_hidden_layers": 1, "hidden_size": 36, "head_dim": 16, "intermediate_size": 64}
FLAGS = [
    "--model-path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "--load-format=dummy",
    f"--json-model-override-args={json.dumps(TINY)}",
    "--max-total-tokens=16384",
]


def peak_mib(lines: int, folder: Path) -> list[float]:
    """Of the command's own process, and of its scheduler."""
    source, target = folder / f"{lines}.jsonl", folder / f"{lines}.out.jsonl"
    with source.open("w") as file:
        for number in range(lines):
            body = {"prompt": f"Story {number} begins", "max_tokens": 2, "temperature": 0}
            request = {"custom_id": f"story-{number}", "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)
    command = [sys.executable, "-m", "samewise", "batch", source, target, *FLAGS]
    job, peaks = psutil.Popen(command, stderr=subprocess.DEVNULL), [0.0, 0.0]
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for index, process in enumerate([job, *job.children()[:1]]):
                peaks[index] = max(peaks[index], process.memory_info().rss / 2**20)
        time.sleep(0.1)
    assert job.returncode == 0 and target.read_bytes().count(b'"error":null}\n') == lines
    return peaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        peak_mib(300, Path(folder))  # compiling kernels takes memory of its own
        for lines in (1_000, 100_000):
            front, scheduler = peak_mib(lines, Path(folder))
            print(f"{lines:>7,} lines: front {front:.0f} MiB, scheduler {scheduler:.0f} MiB")
