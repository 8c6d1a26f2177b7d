"""The recipe of docs/deployment.md: two servers behind SGLang's model gateway."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.serving import Server, wait_until

pytestmark = pytest.mark.slow

KEY = "open-sesame"
SYSTEM_PROMPTS = [f"{letter * 60} is how you talk." for letter in "abcdef"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def over_workers(url, field):
    with suppress(httpx.TransportError):
        listed = httpx.get(f"{url}/workers", headers={"Authorization": f"Bearer {KEY}"}).json()
        return sum(worker[field] for worker in listed["workers"])


def ask(client, system, question, **options):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, seed=3, logprobs=True, **options
    )


@pytest.fixture
def gateway():
    with ExitStack() as stack:
        flags = {"threads": 1, "mem_fraction_static": 0.4, "served_model_name": "tiny"}
        replicas = [
            stack.enter_context(Server(tiny_checkpoint("llama"), api_key=KEY, **flags))
            for _ in range(2)
        ]
        port = free_port()
        router = subprocess.Popen(
            [
                *(sys.executable, "-m", "sglang_router.launch_router", "--policy=cache_aware"),
                *("--host=127.0.0.1", f"--port={port}", f"--api-key={KEY}", "--log-level=warn"),
                *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
                "--cb-failure-threshold=2",
                *("--worker-urls", *(replica.url for replica in replicas)),
            ]
        )
        stack.callback(router.wait)
        stack.callback(router.kill)
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: over_workers(url, "is_healthy") == 2)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        yield stack.enter_context(client), replicas, url


def test_prefixes_stay_on_one_replica_and_any_replica_gives_the_same_answer(gateway):
    client, replicas, url = gateway
    # A new prefix goes to the least loaded replica, so the first requests are held open together.
    with ThreadPoolExecutor(len(SYSTEM_PROMPTS)) as threads, ExitStack() as paused:
        for replica in replicas:
            replica.scheduler.suspend()
            paused.callback(replica.scheduler.resume)
        for count, system in enumerate(SYSTEM_PROMPTS, 1):
            threads.submit(ask, client, system, "Hello?")
            wait_until(lambda count=count: over_workers(url, "load") == count, 30)
    answers = [ask(client, system, "And now?") for system in SYSTEM_PROMPTS]
    assert all(answer.usage.prompt_tokens_details.cached_tokens > 60 for answer in answers)
    assert all(replica.state()["generated_tokens"] for replica in replicas)

    expected = answers[0].choices
    for replica in replicas:
        assert ask(replica.client, SYSTEM_PROMPTS[0], "And now?").choices == expected
    chunks = ask(client, SYSTEM_PROMPTS[0], "And now?", stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected[0].message.content
    completion = {"model": "tiny", "prompt": "Once", "max_tokens": 8, "seed": 1}
    texts = {
        c.completions.create(**completion).choices[0].text for c in (client, replicas[0].client)
    }
    assert len(texts) == 1

    replicas[0].process.terminate()
    replicas[0].process.wait()
    again = [ask(client, system, "And now?") for system in SYSTEM_PROMPTS]
    assert [answer.choices for answer in again] == [answer.choices for answer in answers]
