"""Starting, idling, stopping and dying."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.serving import Server, has_ended, wait_until


def start():
    folder = tiny_checkpoint("llama", max_position_embeddings=200_000)
    return Server(folder, skip_tokenizer_init=True)


def stream(server, **fields):
    body = {"ignore_eos": True, **fields}
    return server.client.completions.create(model="", prompt=[5], stream=True, extra_body=body)


def test_sigterm_lets_open_requests_finish():
    with start() as server:
        folder = Path(server.scheduler.cmdline()[-1])
        chunks = stream(server, max_tokens=500)
        server.scheduler.suspend()  # so that the request is certain to outlast the signal
        server.process.terminate()
        wait_until(lambda: all(c.status != "LISTEN" for c in server.process.net_connections()))
        server.scheduler.resume()
        assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 500
        assert server.process.wait(60) == 0
        assert has_ended(server.scheduler) and not folder.exists()


def test_when_the_scheduler_dies_requests_fail_and_the_server_exits():
    with start() as server, ThreadPoolExecutor() as pool:
        chunks = stream(server)
        whole = pool.submit(
            server.http.post, "/v1/completions", json={"prompt": [5], "ignore_eos": True}
        )
        wait_until(lambda: server.state()["running"] == 2)
        server.scheduler.kill()
        with pytest.raises(openai.APIError, match="killed by signal 9"):
            list(chunks)
        assert whole.result().status_code == 503
        assert server.process.wait(60) == 1
        assert "killed by signal 9" in server.log and "Traceback" not in server.log


def test_threads_follow_the_affinity_and_the_scheduler_follows_a_dead_front():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        server = start()
    finally:
        os.sched_setaffinity(0, allowed)
    with server:
        assert " 1 threads" in server.log
        folder = Path(server.scheduler.cmdline()[-1])
        with stream(server):
            server.process.send_signal(signal.SIGKILL)
            wait_until(lambda: has_ended(server.scheduler))
        assert not folder.exists()


def test_an_idle_server_uses_no_processor(server):
    def used():
        return sum(sum(p.cpu_times()[:2]) for p in (server.process, server.scheduler))

    server.post("/v1/completions", prompt="A", max_tokens=2)
    before = used()
    time.sleep(2)
    assert used() - before < 0.2


def fails_to_start(*flags):
    command = [sys.executable, "-m", "samewise", "serve", *map(str, flags)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    return ended.stderr.splitlines()[-1]


def test_a_busy_port_is_one_clear_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = fails_to_start("--model", "unused", "--port", taken.getsockname()[1])
    assert "in use" in message and "--port" in message


def test_a_checkpoint_that_the_scheduler_cannot_load_is_one_clear_message():
    deeper = json.dumps({"num_hidden_layers": 3})
    flags = ("--port", 0, "--skip-tokenizer-init", "--json-model-override-args", deeper)
    assert "layers.2" in fails_to_start("--model", tiny_checkpoint("llama"), *flags)
