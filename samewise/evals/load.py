"""The load benchmark: throughput and latency of any OpenAI-compatible server."""

import asyncio
import random
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from samewise.evals.client import (
    Api,
    Client,
    Json,
    ServerError,
    Stream,
    cached_tokens,
    map_concurrently,
)

# Each is one token in common vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work number night
point home water room mother area money story fact month right study book eye job word business
issue side kind head house service friend father power hour game line end member law car city
name team minute idea body back parent face level office door health person art war history party
result change morning reason research girl moment air teacher force education""".split()  # noqa: SIM905
PERCENTILES = (50, 90, 99)


def random_prompts(count: int, words: int, shared_words: int, rng: random.Random) -> list[str]:
    shared = rng.choices(_WORDS, k=shared_words)
    return [" ".join(shared + rng.choices(_WORDS, k=words)) for _ in range(count)]


async def measure_load(
    client: Client,
    api: Api,
    prompts: Sequence[str],
    settings: Json,
    concurrency: int,
    rate: float | None,
    rng: random.Random,
) -> Json:
    """Requests arrive at once, or as a Poisson process of `rate` a second."""
    await client.stream(api, "Warm up.", settings)
    gaps = [rng.expovariate(rate) if rate else 0.0 for _ in prompts[1:]]
    start = time.perf_counter()

    async def ask(request: tuple[float, str]) -> Stream | ServerError:
        due, prompt = request
        await asyncio.sleep(start + due - time.perf_counter())
        try:
            return await client.stream(api, prompt, settings)
        except ServerError as error:
            return error

    requests = list(zip(accumulate(gaps, initial=0.0), prompts, strict=True))
    outcomes = await map_concurrently(ask, requests, concurrency, "bench")
    seconds = time.perf_counter() - start
    errors = [outcome for outcome in outcomes if isinstance(outcome, ServerError)]
    if len(errors) == len(outcomes):
        raise errors[0]
    report = summarize([outcome for outcome in outcomes if isinstance(outcome, Stream)], seconds)
    return report | {"failed": len(errors), "first_error": str(errors[0]) if errors else None}


def summarize(streams: Sequence[Stream], seconds: float) -> Json:
    # A piece may hold several tokens, so pieces are counted only if the server gives no usage.
    lengths = [s.usage.get("completion_tokens") or len(s.arrivals) for s in streams]
    prompt_tokens = sum(s.usage.get("prompt_tokens") or 0 for s in streams)
    latencies = {
        "time_to_first_token": [s.arrivals[0] for s in streams],
        "inter_token": [b - a for s in streams for a, b in pairwise(s.arrivals)],
        "time_per_output_token": [
            (s.arrivals[-1] - s.arrivals[0]) / (length - 1)
            for s, length in zip(streams, lengths, strict=True)
            if length > 1
        ],
        "end_to_end": [s.arrivals[-1] for s in streams],
    }
    return {
        "completed": len(streams),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(cached_tokens(s.usage) for s in streams),
        "output_tokens": sum(lengths),
        "requests_per_second": len(streams) / seconds,
        "prompt_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": sum(lengths) / seconds,
        "latency_ms": {name: _spread(values) for name, values in latencies.items() if values},
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    ms = np.array(seconds) * 1000
    percentiles = {f"p{p}": float(np.percentile(ms, p)) for p in PERCENTILES}
    return {"mean": float(ms.mean()), **percentiles, "max": float(ms.max())}
