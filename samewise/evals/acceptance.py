"""How many tokens speculation yields in a step, what that gains, and whether anything changes."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from samewise.args import ServerArgs
from samewise.contracts.errors import ConfigError
from samewise.contracts.prompts import Prompt
from samewise.engine import Engine
from samewise.evals.client import Json, connect, map_concurrently

_RESAMPLES = 2000
_MOST_THREADS = 4096  # one is started for each request that is open at once
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_MARKED_NUMBER = re.compile(rf"(?:####|\\boxed\{{)[\s$\\]*({_NUMBER.pattern})")


@dataclass(frozen=True)
class Target:
    """An engine in this process, or a server."""

    info: Json
    chat: Callable[[list[dict[str, str]], Json, Json], Awaitable[Json]]  # sampling, then options


@dataclass(frozen=True)
class Trial:
    """One prompt's results, a turn each."""

    results: list[Json]

    def total(self, name: str) -> int:
        return sum(result["meta_info"][name] for result in self.results)

    @property
    def outputs(self) -> list[object]:
        return [(r["text"], r["output_ids"], r["meta_info"]["finish_reason"]) for r in self.results]


@asynccontextmanager
async def local_target(args: ServerArgs, template_settings: Json) -> AsyncIterator[Target]:
    with ThreadPoolExecutor(_MOST_THREADS) as threads, Engine(args) as engine:

        async def chat(messages: list[dict[str, str]], sampling: Json, options: Json) -> Json:
            call = threads.submit(engine.chat, messages, sampling, template_settings, **options)
            return await asyncio.wrap_future(call)

        yield Target(engine.get_server_info(), chat)


@asynccontextmanager
async def remote_target(
    url: str, key: str | None, template_settings: Json
) -> AsyncIterator[Target]:
    async with connect(url, key) as client:

        async def chat(messages: list[dict[str, str]], sampling: Json, options: Json) -> Json:
            asked = {"messages": messages, "chat_template_kwargs": template_settings}
            tokens = (await client.call("/tokenize", asked))["tokens"]
            body = {"input_ids": tokens, "sampling_params": sampling, **options}
            return await client.call("/generate", body)

        yield Target(await client.call("/server_info"), chat)


async def measure_acceptance(
    target: Target, prompts: Sequence[Prompt], sampling: Json, adaptive: bool, concurrency: int
) -> Json:
    if target.info.get("speculative_algorithm") in (None, "NONE"):
        raise ConfigError("speculation is off. Start the engine with a --speculative-algorithm")
    block = target.info["speculative_num_draft_tokens"]
    modes = {"off": 0, "on": None if adaptive else block}

    async def converse(prompt: Prompt, mode: str) -> Trial:
        # With its own salt, neither mode finds what the other has computed.
        options = {"speculative_num_draft_tokens": modes[mode], "cache_salt": uuid.uuid4().hex}
        results: list[Json] = []
        for _ in prompt.turns:
            messages = prompt.messages(tuple(result["text"] for result in results))
            results.append(await target.chat(messages, sampling, options))
        return Trial(results)

    async def run(some: Sequence[Prompt], mode: str) -> tuple[list[Trial], float]:
        start = time.perf_counter()
        trials = await map_concurrently(
            lambda prompt: converse(prompt, mode), some, concurrency, f"speculation {mode}"
        )
        return trials, time.perf_counter() - start

    for mode in modes:  # compiling and recording are no part of either mode's time
        await run(prompts[:concurrency], mode)
    plain, plain_seconds = await run(prompts, "off")
    trials, seconds = await run(prompts, "on")
    tokens = sum(trial.total("completion_tokens") for trial in trials)
    plain_tokens = sum(trial.total("completion_tokens") for trial in plain)
    return {
        "algorithm": target.info["speculative_algorithm"],
        "draft_tokens": "adaptive" if adaptive else block,
        "prompts": len(prompts),
        "output_tokens": tokens,
        **summarize(trials, block),
        "tokens_per_second": tokens / seconds,
        "tokens_per_second_off": plain_tokens / plain_seconds,
        "speedup": tokens / seconds / (plain_tokens / plain_seconds),
        "outputs_differ": sum(a.outputs != b.outputs for a, b in zip(plain, trials, strict=True)),
        "score": score(prompts, [trial.results[-1]["text"] for trial in trials]),
    }


def summarize(trials: Sequence[Trial], block: int) -> Json:
    """Acceptance length is all output tokens over all the steps after the prompts' own."""
    histogram = np.zeros(block, dtype=np.int64)  # [k]: steps that accepted k proposals
    counts = np.zeros((len(trials), 2))  # each trial's tokens and steps
    for count, trial in zip(counts, trials, strict=True):
        for meta in (result["meta_info"] for result in trial.results):
            length = meta["completion_tokens"]
            # A request that never had a draft reports no steps, but took one for each token.
            steps = (
                meta["spec_correct_drafts_histogram"] if meta["spec_verify_ct"] else [length - 1]
            )
            histogram[: len(steps)] += steps
            count += (length, sum(steps))

    def length_of(sample: np.ndarray) -> float:
        tokens, steps = sample.sum(axis=0)
        return float(tokens / steps) if steps else 1.0

    # Steps of one answer are alike, so it is the prompts that are resampled.
    rng = np.random.default_rng(0)
    resampled = [length_of(rng.choice(counts, len(counts))) for _ in range(_RESAMPLES)]
    reaching = histogram[::-1].cumsum()[::-1]  # [k]: steps that accepted at least k
    proposed = sum(trial.total("spec_num_proposed_drafts") for trial in trials)
    return {
        "accept_length": length_of(counts),
        "accept_length_interval": np.percentile(resampled, [2.5, 97.5]).tolist(),
        "accept_rate": int(reaching[1:].sum()) / max(proposed, 1),
        "accepted_by_position": (reaching[1:] / max(reaching[0], 1)).tolist(),
    }


def score(prompts: Sequence[Prompt], replies: Sequence[str]) -> float | None:
    """GSM8K's accuracy: the share of replies whose final number is the answer's."""
    marks = [
        expected == final_number(reply)
        for prompt, reply in zip(prompts, replies, strict=True)
        if (expected := final_number(prompt.answer or "")) is not None
    ]
    return sum(marks) / len(marks) if marks else None


def final_number(text: str) -> Decimal | None:
    """The last number that "####" or \\boxed marks, or else the last of all."""
    numbers = _MARKED_NUMBER.findall(text) or _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def plot(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    shares = report["accepted_by_position"]
    positions = range(1, len(shares) + 1)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar(positions, shares)
    axes.set(
        title=f"{report['algorithm']}: acceptance length {report['accept_length']:.2f},"
        f" speed-up {report['speedup']:.2f}",
        xlabel="Position in the draft",
        ylabel="Share of steps that accepted it",
        xticks=positions,
        ylim=(0, 1),
    )
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"cannot write --plot {path}: {error}") from None
