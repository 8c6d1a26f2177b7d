"""The measuring commands, against a real server and a real engine."""

import json

import pytest
from click.testing import CliRunner

from samewise.cli import main
from tests.batch.jobs import save
from tests.checkpoints import tiny_checkpoint
from tests.serving import Server

KEY = "open-sesame"


@pytest.fixture(scope="module")
def server():
    with Server(tiny_checkpoint("llama"), api_key=KEY, speculative_num_draft_tokens=5) as server:
        yield server


@pytest.fixture
def measure(tmp_path):
    def run(*words, status=0):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        result = CliRunner().invoke(
            main, [*map(str, words), f"--json={path}"], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return json.loads(path.read_text()) if path.exists() else None, result.output

    return run


@pytest.fixture
def prompts(tmp_path):
    rows = [
        {"question": "One and one, one and one?", "answer": "#### 123456"},
        {"prompt": "def f():"},
        {"turns": ["Say it.", "Say it again."]},
    ]
    return save(tmp_path / "prompts.jsonl", rows)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_bench_counts_what_the_server_did(server, measure, api):
    before = server.state()["generated_tokens"]
    sizes = ["--num-prompts=6", "--input-len=4", "--shared-prefix-len=8", "--output-len=20"]
    report, table = measure(
        "bench", f"--url={server.url}/v1/", f"--api-key={KEY}", f"--api={api}", *sizes
    )
    assert (report["completed"], report["failed"], report["output_tokens"]) == (6, 0, 120)
    assert server.state()["generated_tokens"] - before == 120 + 20  # and the warm-up's
    assert 0 < report["cached_tokens"] < report["prompt_tokens"]
    assert "time to first token" in table


@pytest.mark.parametrize("flags", [[], ["--api=completions", "--temperature=1"]])
def test_determinism_finds_no_difference(server, measure, flags):
    flags = [
        f"--url={server.url}",
        f"--api-key={KEY}",
        "--num-prompts=3",
        "--max-tokens=12",
        *flags,
    ]
    report, _ = measure("eval", "determinism", *flags)
    runs = report["runs"]
    assert {(r["answers_differ"], r["logprobs_differ"]) for r in runs.values()} == {(0, 0)}
    assert runs["batched"]["cached_tokens"] == 0 < runs["cached"]["cached_tokens"]


def test_a_refusal_is_one_message(server, measure):
    assert "answered 401" in measure("bench", f"--url={server.url}", status=1)[1]


def test_acceptance_is_the_same_in_process_and_by_url(server, measure, prompts, tmp_path):
    common = ["eval", "acceptance", f"--prompts={prompts}", "--max-tokens=150"]
    remote, _ = measure(*common, f"--url={server.url}", f"--api-key={KEY}", "--min-accept-length=1")
    local, table = measure(
        *common,
        f"--model={tiny_checkpoint('llama')}",
        "--speculative-num-draft-tokens=5",
        "--concurrency=3",
        f"--plot={tmp_path / 'plot.png'}",
        "--min-accept-length=5.5",
        "--min-score=0.5",
        status=1,
    )
    for name in ("accept_length", "accepted_by_position", "output_tokens"):
        assert local[name] == remote[name]
    low, high = local["accept_length_interval"]
    assert 1 < low <= local["accept_length"] <= high < 5.5
    assert len(local["accepted_by_position"]) == 4
    assert (local["outputs_differ"], local["score"]) == (0, 0)
    assert "is below 5.5, and the accuracy 0.000 is below 0.5" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_drawn_is_refused_before_measuring(measure, prompts, tmp_path):
    flags = [f"--model={tiny_checkpoint('llama')}", f"--prompts={prompts}", "--max-tokens=2"]
    report, message = measure("eval", "acceptance", *flags, f"--plot={tmp_path}/a.txt", status=2)
    assert report is None and ".png" in message
