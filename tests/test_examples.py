"""The examples, on pretrained weights, from outside the checkout."""

import subprocess
import sys
from pathlib import Path

from tests.serving import SMOL, Server

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, folder, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_offline_runs_once_with_no_main_guard(tmp_path):
    output = run("offline.py", tmp_path)
    assert output.count("Same to the last bit: True") == 1
    assert "Paris" in output.splitlines()[-1]


def test_the_clients(tmp_path):
    with Server(SMOL) as server:
        assert "Paris" in run("client.py", tmp_path, server.url)
        review, call = run("structured.py", tmp_path, server.url).splitlines()
    assert review.startswith("Review(mood=") and call.startswith("Weather(city='Paris")
