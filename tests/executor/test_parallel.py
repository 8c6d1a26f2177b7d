"""Two ranks as real processes, on Gloo."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest
import torch

from samewise import Engine
from samewise.contracts.errors import EngineDeadError
from tests.checkpoints import tiny_checkpoint, transformers_logprobs
from tests.drafts import save_draft
from tests.serving import has_ended, wait_until

pytestmark = pytest.mark.slow

PROMPT = [7, 8, 9, 10, 11, 12, 13] * 7
OTHERS = [list(range(20, 60)), [*PROMPT[:20], 5, 6]]
SAMPLED = {"temperature": 0.7, "sampling_seed": 3, "max_new_tokens": 24, "ignore_eos": True}
# Few tokens to choose from, so that the text repeats and n-gram drafts are partly right.
REPETITIVE = SAMPLED | {"logit_bias": {7: 50, 8: 49}}
ENDLESS = {"max_new_tokens": 1900, "ignore_eos": True}


def two_ranks(family, **flags):
    return Engine(tiny_checkpoint(family), tp_size=2, skip_tokenizer_init=True, **flags)


def generate(engine, prompts, draft_tokens):
    return engine.generate(
        input_ids=prompts,
        sampling_params=REPETITIVE,
        return_logprob=True,
        speculative_num_draft_tokens=draft_tokens,
    )


def rows(result):
    return [row[:2] for row in result["meta_info"]["output_token_logprobs"]]


def assert_matches_transformers(family, result):
    logprobs, tokens = zip(*rows(result), strict=True)
    expected = transformers_logprobs(tiny_checkpoint(family), [*PROMPT, *tokens])
    expected = expected[len(PROMPT) - 1 : -1][range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)


def processes_of(engine):
    scheduler = psutil.Process(engine.get_server_info()["scheduler_pid"])
    return scheduler, *scheduler.children()


def assert_all_end(processes):
    wait_until(lambda: all(map(has_ended, processes)), 10)


@pytest.mark.parametrize(
    ("family", "dflash"),
    [("llama", True), ("qwen3_5", False), ("qwen3_moe", False), ("deepseek_v3", False)],
)
def test_matches_transformers_and_keeps_the_promise(family, dflash, tmp_path):
    draft = str(save_draft(tmp_path)) if dflash else None
    with two_ranks(family, speculative_draft_model_path=draft, chunked_prefill_size=32) as engine:
        alone = generate(engine, PROMPT, 0)
        cached = generate(engine, PROMPT, 4)
        engine.flush_cache()
        batched = generate(engine, [*OTHERS, PROMPT], 4)[-1]
        processes = processes_of(engine)
        connections = [c for process in processes for c in process.net_connections()]
    assert_matches_transformers(family, alone)
    assert cached["meta_info"]["cached_tokens"] > 0
    assert cached["meta_info"]["spec_num_proposed_drafts"] > 0
    assert dflash or cached["meta_info"]["spec_num_correct_drafts"] > 0
    assert rows(cached) == rows(batched) == rows(alone)
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    assert_all_end(processes)


@pytest.mark.parametrize(
    ("rank", "fault"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)]
)
def test_a_rank_that_dies_or_hangs_fails_open_requests(rank, fault):
    timeout = 15
    with two_ranks("llama", dist_timeout=timeout) as engine:
        processes = processes_of(engine)
        folder = Path(processes[1].cmdline()[-2])
        stream = engine.generate(input_ids=PROMPT, sampling_params=ENDLESS, stream=True)
        next(stream)
        processes[rank].send_signal(fault)
        began = time.monotonic()
        with pytest.raises(EngineDeadError, match="rank" if rank else "scheduler"):
            list(stream)
        assert time.monotonic() - began < 10 + timeout * (fault == signal.SIGSTOP)
        assert_all_end(processes)
    assert not folder.exists()


def test_an_idle_engine_notices_a_dead_rank(tmp_path, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit('a script shadows an import')")
    monkeypatch.chdir(tmp_path)
    with two_ranks("llama") as engine:
        processes = processes_of(engine)
        processes[1].kill()
        assert_all_end(processes)
        with pytest.raises(EngineDeadError):
            generate(engine, PROMPT, 0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def node(rank, meeting_port, port):
    command = [sys.executable, "-m", "samewise", "serve", "--model", tiny_checkpoint("llama")]
    command += ["--tp-size", "2", "--nnodes", "2", "--node-rank", str(rank), "--threads", "1"]
    command += ["--dist-init-addr", f"127.0.0.1:{meeting_port}", "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def test_two_nodes_are_two_commands():
    meeting_port, port = free_port(), free_port()
    with node(1, meeting_port, port) as second, node(0, meeting_port, port) as first:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=12)
        model = client.models.list().data[0].id
        reply = client.completions.create(model=model, prompt=PROMPT, max_tokens=1, logprobs=0)
        [logprob] = reply.choices[0].logprobs.token_logprobs
        expected = transformers_logprobs(tiny_checkpoint("llama"), PROMPT)[-1]
        assert (expected - logprob).abs().min() < 1e-5
        first.terminate()
        assert second.wait(30) == 0
