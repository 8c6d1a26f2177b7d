"""Batch files for the tiny checkpoint, and the command that runs them."""

import json
import sys

from tests.checkpoints import tiny_checkpoint


def request(custom_id, prompt="Once upon a time", **settings):
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 1, "ignore_eos": True, **settings}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def save(path, rows):
    """A row that is text is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    return path


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def command(source, target, *flags):
    model = f"--model={tiny_checkpoint('llama')}"
    return [sys.executable, "-m", "samewise", "batch", model, str(source), str(target), *flags]
