"""`samewise batch` on a real engine."""

import subprocess

import psutil
import pytest

from tests.batch.jobs import command, lines_in, request, results, save
from tests.serving import has_ended, wait_until

CHAT = {"messages": [{"role": "user", "content": "héllo"}], "max_tokens": 5, "logprobs": True}
ROWS = [
    request("first"),
    request("too long", "word " * 3000),
    request("second"),
    '{"custom_id": "cut off", "url": ',
    request("first"),
    {"custom_id": "chat", "url": "/v1/chat/completions", "body": CHAT},
    request("route") | {"url": "/v1/embeddings"},
    {"custom_id": "no body", "url": "/v1/completions"},
    request("latin-1", "caf\udce9"),
    "[" * 100_000,
    request("seed a", seed=5),
    request("seed b", seed=5),
    *(request(number, max_tokens=60 - number % 50) for number in range(300)),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    source, target = save(folder / "in.jsonl", ROWS), folder / "out.jsonl"
    run = subprocess.run(command(source, target), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "305 of 312 requests answered. The first error is in request 2" in run.stderr
    return target


def test_each_line_gets_a_result_or_an_error_in_its_place(finished):
    rows = results(finished)
    outcomes = [
        (row["custom_id"], row["response"] and row["response"]["status_code"], row["error"])
        for row in rows
    ]
    expected = [
        ("first", 200, None),
        ("too long", 400, "tokens"),
        ("second", 200, None),
        (None, None, "truncated"),
        ("first", None, "an earlier line has this custom_id"),
        ("chat", 200, None),
        ("route", 400, "url must be"),
        ("no body", None, "`body`"),
        ("latin-1", None, "not UTF-8"),
        (None, None, "not a batch request"),
        ("seed a", 200, None),
        ("seed b", 200, None),
        *((str(number), 200, None) for number in range(300)),
    ]
    for (*outcome, error), (*wanted, reason) in zip(outcomes, expected, strict=True):
        assert outcome == wanted
        assert reason in error["message"] if reason else error is None
    assert len({row["id"] for row in rows}) == len(rows)
    assert rows[-1]["response"]["body"]["usage"]["completion_tokens"] == 11


def test_a_line_without_a_seed_takes_one_from_its_custom_id(finished):
    answered = [row for row in results(finished) if not row["error"]]
    choices = {row["custom_id"]: row["response"]["body"]["choices"][0] for row in answered}
    assert choices["first"]["text"] != choices["second"]["text"]
    assert choices["seed a"] == choices["seed b"]
    assert choices["seed a"]["sampling_seed"] == 5


def test_a_job_that_is_killed_and_resumed_gives_the_same_file(finished, tmp_path):
    source, target = save(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    slowly = command(source, target, "--max-running-requests=1")

    first = psutil.Popen(slowly, stderr=subprocess.DEVNULL)
    wait_until(lambda: lines_in(target) > 15)
    [scheduler] = first.children()
    first.kill()
    first.wait()
    wait_until(lambda: has_ended(scheduler), 30)
    done = lines_in(target)

    # The engine's death is no line's fault, so it must not be recorded as an answer.
    second = psutil.Popen(slowly, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: lines_in(target) > done)
    second.children()[0].kill()
    log = second.communicate()[1]
    assert second.returncode == 1
    assert "scheduler process was killed" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert lines_in(target) < len(ROWS)

    subprocess.run(command(source, target), check=True)
    assert target.read_bytes() == finished.read_bytes()
