"""Does a server give the same answers alone, from its cache and in a batch?"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from samewise.evals.client import (
    Api,
    Client,
    Json,
    ServerError,
    cached_tokens,
    map_concurrently,
    text_of,
)

_TOPICS = (
    "how a lighthouse keeper spent a winter",
    "why bread rises",
    "the rules of a card game that you invent",
    "what a compiler does with a loop",
    "a journey from Lisbon to Vienna by train",
    "how bees choose a new home",
    "the case for and against daylight saving time",
    "how to estimate the number of pianos in a city",
)
_READERS = ("a curious child", "an engineer who likes exact figures", "a poet with little time")
_ADVICE = "Be concrete, give an example, and mention what people most often get wrong. "


def builtin_prompts() -> list[str]:
    """Of unequal lengths, and long enough to fill a cache page on any server."""
    pairs = [(topic, reader) for reader in _READERS for topic in _TOPICS]
    return [
        f"Write about {topic}, for {reader}. {_ADVICE * (2 + 3 * index % 7)}".strip()
        for index, (topic, reader) in enumerate(pairs)
    ]


@dataclass(frozen=True)
class Answer:
    text: str
    logprobs: list[tuple[str, float]]  # of each token; empty if the server gives none
    cached_tokens: int


async def check_determinism(
    client: Client, api: Api, prompts: Sequence[str], settings: Json, concurrency: int
) -> Json:
    """Compare three ways of asking with each prompt asked alone and cold."""
    settings = await _accepted(client, api, settings)
    salt = settings.get("cache_salt")

    async def run(title: str, cache: str, at_once: int) -> list[Answer]:
        async def ask(index: int) -> Answer:
            # A new salt gives a cold cache without flushing anyone else's.
            own = {"cache_salt": f"{salt}-{cache}-{index}" if salt else None}
            return _read(await client.complete(api, prompts[index], settings | own))

        return await map_concurrently(ask, range(len(prompts)), at_once, title)

    alone = await run("alone", "alone", 1)
    others = {
        "cached": await run("cached", "alone", 1),
        "batched": await run("batched", "batched", concurrency),
        "batched and cached": await run("batched and cached", "batched", concurrency),
    }
    runs = {title: compare(alone, answers) for title, answers in others.items()}
    return {
        "prompts": len(prompts),
        "identical": not any(r["answers_differ"] or r["logprobs_differ"] for r in runs.values()),
        "runs": runs,
    }


def compare(expected: Sequence[Answer], answers: Sequence[Answer]) -> Json:
    pairs = list(zip(expected, answers, strict=True))
    scored = all(answer.logprobs or not answer.text for answer in (*expected, *answers))
    return {
        "answers_differ": sum(a.text != b.text for a, b in pairs),
        "logprobs_differ": sum(a.logprobs != b.logprobs for a, b in pairs) if scored else None,
        "largest_difference": max(_difference(a, b) for a, b in pairs) if scored else None,
        "cached_tokens": sum(answer.cached_tokens for answer in answers),
    }


def _difference(first: Answer, second: Answer) -> float:
    """Up to the first token that differs, after which the two score different texts."""
    largest = 0.0
    for (token, value), (other, again) in zip(first.logprobs, second.logprobs, strict=False):
        if token != other:
            break
        largest = max(largest, abs(value - again))
    return largest


async def _accepted(client: Client, api: Api, settings: Json) -> Json:
    """The settings, with a cache salt and logprobs unless the server refuses them."""
    salt, logprobs = {"cache_salt": uuid.uuid4().hex}, {"logprobs": True if api == "chat" else 1}
    for extra in (salt | logprobs, logprobs, salt):
        try:
            await client.complete(api, "Hello", extra | settings)
            return extra | settings
        except ServerError as error:
            if error.status not in (400, 422):
                raise
    return dict(settings)


def _read(response: Json) -> Answer:
    if not response.get("choices"):
        raise ServerError("the server's answer has no choices; is it OpenAI-compatible?")
    choice = response["choices"][0]
    scores = choice.get("logprobs") or {}
    if "content" in scores:
        logprobs = [(entry["token"], entry["logprob"]) for entry in scores["content"] or ()]
    else:
        logprobs = list(
            zip(scores.get("tokens", ()), scores.get("token_logprobs", ()), strict=True)
        )
    return Answer(text_of(choice), logprobs, cached_tokens(response.get("usage") or {}))
