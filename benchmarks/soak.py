"""Many clients on a small pool, with cancels and bad requests: python -m benchmarks.soak

Every finished answer must equal its solo run to the last bit, every page must come back, and memory
must stay flat. Exits with 1 otherwise.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

import httpx

from tests.serving import SMOL, Server

WORDS = "the a cat dog river city walks sees finds red old small quickly under over and".split()  # noqa: SIM905
EXTRAS = [
    {},
    {"temperature": 0},
    {"n": 2},
    {"stop": [" the", "\n\n"]},
    {"top_k": 20, "top_p": 0.9, "frequency_penalty": 0.5},
    {"speculative_num_draft_tokens": 4, "temperature": 0},
    {"regex": "( [a-z]{1,6}){3,9}"},
    {"echo": True},
    {"cache_salt": "tenant"},
]
BAD = [{"prompt": ""}, {"prompt": [5] * 5000}, {"logit_bias": {"999999": 1}}, {"regex": "("}]
ALLOWED_GROWTH_BYTES = 32e6


def make_requests(count: int, chance: random.Random) -> list[dict]:
    def words(most: int) -> str:
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    preambles = ["", *(words(80) for _ in range(3))]
    return [
        {"prompt": f"{chance.choice(preambles)} {words(24)}", "max_tokens": chance.randint(1, 128)}
        | {"seed": seed, "logprobs": 1, **chance.choice(EXTRAS)}
        for seed in range(count)
    ]


def gather(responses: list[dict]) -> dict:
    """A response or a stream's chunks as (text, logprobs, finish reason) for each choice."""
    answers: dict = {}
    for choice in (choice for response in responses for choice in response["choices"]):
        text, logprobs, _ = answers.get(choice["index"], ("", [], None))
        logprobs = logprobs + choice["logprobs"]["token_logprobs"]
        answers[choice["index"]] = text + choice["text"], logprobs, choice["finish_reason"]
    return answers


async def ask(http: httpx.AsyncClient, body: dict, stream: bool) -> dict:
    response = await http.post("/v1/completions", json=body | {"stream": stream})
    response.raise_for_status()
    if not stream:
        return gather([response.json()])
    events = response.text.split("\n\n")
    return gather([json.loads(event[6:]) for event in events if event.startswith("data: {")])


async def client(url: str, solo: list, deadline: float, seed: int, counts: Counter) -> None:
    chance = random.Random(seed)
    async with httpx.AsyncClient(base_url=url, timeout=600, verify=False) as http:
        while time.monotonic() < deadline:
            (body, expected), kind = chance.choice(solo), chance.random()
            if kind < 0.1:
                response = await http.post("/v1/completions", json=body | chance.choice(BAD))
                counts["refused" if response.status_code == 400 else "wrong"] += 1
                continue
            try:  # an impatient client hangs up while queued or in mid-answer
                async with asyncio.timeout(chance.uniform(0, 8) if kind < 0.3 else None):
                    answer = await ask(http, body, stream=chance.random() < 0.5)
                counts["identical" if answer == expected else "wrong"] += 1
            except TimeoutError:
                counts["cancelled"] += 1


async def soak(server: Server, solo: list, clients: int, seconds: float) -> tuple[Counter, list]:
    counts: Counter = Counter()
    deadline, memory = time.monotonic() + seconds, []
    async with asyncio.TaskGroup() as group:
        for seed in range(clients):
            group.create_task(client(server.url, solo, deadline, seed, counts))
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            memory.append(sum(p.memory_info().rss for p in (server.process, server.scheduler)))
    return counts, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=100, help="different ones")
    parser.add_argument("--pool-tokens", type=int, default=512)
    options = parser.parse_args()

    with Server(options.model, max_total_tokens=options.pool_tokens) as server:
        solo = []
        for body in make_requests(options.requests, random.Random(0)):
            server.post("/flush_cache")
            plain = body | {"speculative_num_draft_tokens": 0}
            solo.append((body, gather([server.post("/v1/completions", **plain)])))
        counts, memory = asyncio.run(soak(server, solo, options.clients, options.seconds))
        server.wait_until_idle()
        server.post("/flush_cache")
        state, clean_log = server.state(), "Traceback" not in server.log

    growth = memory[-1] - memory[2]  # the first samples are the warm-up
    report = {
        **{name: counts[name] for name in ("identical", "wrong", "cancelled", "refused")},
        **{name: state[name] for name in ("preemptions", "cached_tokens", "verify_steps")},
        "every_page_free": state["free"] == state["total"],
        "clean_log": clean_log,
        "resident_mb": [round(size / 1e6) for size in memory],
    }
    print(json.dumps(report))
    passed = counts["identical"] and not counts["wrong"] and report["every_page_free"]
    sys.exit(0 if passed and clean_log and growth < ALLOWED_GROWTH_BYTES else 1)


if __name__ == "__main__":
    main()
