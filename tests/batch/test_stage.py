"""Jobs on a real local Ray cluster, and Parquet."""

import ipaddress
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.batch.jobs import command, lines_in, request, results, save
from tests.checkpoints import tiny_checkpoint
from tests.serving import has_ended, wait_until

pytestmark = pytest.mark.slow

# Twice the rows that two actors hold at once, so that both have work.
GOOD = [request(f"r{n}", f"Story {n}:", max_tokens=2 + n % 9, logprobs=1) for n in range(2200)]
ROWS = [*GOOD[:200], "not JSON", GOOD[0], request("long", "word " * 3000), *GOOD[200:]]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """The job on one engine, without Ray."""
    folder = tmp_path_factory.mktemp("single")
    subprocess.run(command(save(folder / "in.jsonl", ROWS), folder / "out.jsonl"), check=True)
    return folder


def listening_hosts(processes):
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            hosts |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    return {ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts}


def engines_of(job):
    engines = []
    for process in job.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "samewise.scheduler" in process.cmdline():
                engines.append(process)
    return engines


def decoded(table):
    return [
        row | {name: json.loads(row[name] or "null") for name in ("response", "error")}
        for row in table.to_pylist()
    ]


def test_with_an_actor_killed_with_blocks_in_hand_the_output_equals_a_single_engines(
    single, tmp_path
):
    target = tmp_path / "out.jsonl"
    job = psutil.Popen(
        command(single / "in.jsonl", target, "--ray-workers=2", "--max-running-requests=4")
    )
    try:
        # An actor starts its engine once it holds blocks. The first result can come too late:
        # it is written in order, so by then every other block may be done.
        wait_until(lambda: len(engines_of(job)) == 2 or job.poll() is not None, 300)
        family, engines = job.children(recursive=True), engines_of(job)
        hosts = listening_hosts(family)
        engines[0].parent().kill()
        assert lines_in(target) < len(ROWS)
        assert job.wait(400) == 0
    finally:
        with suppress(psutil.NoSuchProcess):
            job.kill()
    assert len(engines) == 2
    assert hosts and all(host.is_loopback for host in hosts)
    assert target.read_bytes() == (single / "out.jsonl").read_bytes()
    wait_until(lambda: all(map(has_ended, family)), 30)


def test_parquet_to_parquet(single, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    source, target = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pq.write_table(pa.Table.from_pylist([*GOOD[:20], request("odd", top_k=-5)]), source)
    subprocess.run(command(source, target), check=True)
    *answered, refused = decoded(pq.read_table(target))
    assert answered == results(single / "out.jsonl")[:20]
    assert "top_k" in refused["error"]["message"]
    assert set(tmp_path.iterdir()) == {source, target}

    before = target.read_bytes()
    assert subprocess.run(command(source, target)).returncode == 0
    assert subprocess.run(command(source, target, "--random-seed=9")).returncode == 1
    assert target.read_bytes() == before


def test_the_stage_in_a_pipeline_of_ones_own(single, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [row | {"body": json.dumps(row["body"])} for row in GOOD[:150]]
    pq.write_table(pa.Table.from_pylist([*rows, rows[0] | {"body": "{"}]), tmp_path / "in.parquet")
    script = Path(__file__).parents[2] / "examples" / "ray_pipeline.py"
    arguments = [tiny_checkpoint("llama"), tmp_path / "in.parquet", tmp_path / "out"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    found = decoded(pq.read_table(tmp_path / "out"))
    answered = sorted((r for r in found if not r["error"]), key=lambda r: int(r["custom_id"][1:]))
    assert answered == results(single / "out.jsonl")[:150]
    assert len(found) == 151


def test_a_damaged_parquet_file_is_named(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(GOOD[:20]), source := tmp_path / "in.parquet")
    source.write_bytes(b"PAR1" + b"\xff" * 40 + source.read_bytes()[44:])
    run = subprocess.run(command(source, tmp_path / "out.jsonl"), capture_output=True, text=True)
    assert run.returncode == 1
    assert f"cannot read {source} as Parquet" in run.stderr
