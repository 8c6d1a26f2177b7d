"""Reading, resuming and refusing to overwrite. No engine is needed to see those."""

import os
import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest

from samewise.args import ServerArgs
from samewise.batch.files import Journal
from samewise.batch.items import Job, Result, custom_id_of
from samewise.batch.runner import run_batch
from samewise.contracts.errors import ConfigError
from samewise.engine import limits
from tests.batch.jobs import request, results, save

ARGS = ServerArgs(model_path="m")
ROWS = [request("a"), "not JSON", request("é\u2028"), request("a")]


def acknowledge(args, items, write):
    job = Job(args)
    for item in items:
        write(Result(job.id_of(item), custom_id_of(item.text)))


def run(source, target, args=ARGS):
    run_batch(args, source, target, acknowledge)
    return target.read_bytes()


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_job_cut_at_any_byte_resumes_to_the_same_file(source, target):
    whole = run(source, target)
    for length in range(len(whole) + 1):
        target.write_bytes(whole[:length])
        assert run(source, target) == whole


def test_a_finished_job_starts_no_engine_and_a_longer_input_continues(source, target):
    whole = run(source, target)
    assert "4 results are from an earlier run" in run_batch(ARGS, source, target)
    tuned = replace(ARGS, threads=3, max_running_requests=2, speculative_algorithm="NONE")
    assert run(save(source, [*ROWS, request("z")]), target, tuned).startswith(whole)
    assert [row["custom_id"] for row in results(target)] == ["a", None, "é\u2028", "a", "z"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\n\t\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'": ', b'":').replace("é".encode(), b"\\u00e9"),
    ],
    ids=["BOM", "CRLF", "CR", "blank lines", "no last newline", "another JSON writer"],
)
def test_files_as_people_save_them(source, target, resave):
    whole = run(source, target)
    target.unlink()
    source.write_bytes(resave(source.read_bytes()))
    assert run(source, target) == whole


def test_an_overlong_line_is_one_line(source, target, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 200)
    run(save(source, [request("a"), request("b", "x" * 1000), request("c")]), target)
    assert [row["custom_id"] for row in results(target)] == ["a", None, "c"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_overwritten(source, target, link):
    before = source.read_bytes()
    link(source, target)
    for name in (source, target):
        with pytest.raises(ConfigError, match="is the input"):
            run(source, name)
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("rows", "changes"),
    [
        (ROWS, {"model_path": "other"}),
        (ROWS, {"random_seed": 1}),
        (ROWS, {"quantization": "int4"}),
        ([*ROWS[:2], request("é\u2028", "edited"), ROWS[3]], {}),
        (ROWS[:3], {}),
    ],
)
def test_another_jobs_output_is_left_as_it_is(source, target, rows, changes):
    target.write_bytes(before := run(source, target)[:-5])
    with pytest.raises(ConfigError, match="not this job's output"):
        run(save(source, rows), target, replace(ARGS, **changes))
    assert target.read_bytes() == before


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b"\n", b'{"id":"x"}\n'])
def test_any_other_file_is_left_as_it_is(source, target, content):
    target.write_bytes(content)
    with pytest.raises(ConfigError, match="not this job's output"):
        run(source, target)
    assert target.read_bytes() == content


def test_two_runs_cannot_share_an_output(source, target):
    with closing(Journal(target)), pytest.raises(ConfigError, match="another job is writing"):
        run(source, target)


def test_a_missing_folder_is_named(source, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot use .*absent"):
        run(source, tmp_path / "absent" / "out.jsonl")


def test_memory_does_not_grow_with_the_job(source, tmp_path):
    def peak(lines):
        save(source, (request(f"request {number}") for number in range(lines)))
        tracemalloc.start()
        run_batch(ARGS, source, tmp_path / f"{lines}.jsonl", acknowledge)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) + 100_000 > peak(5000)
