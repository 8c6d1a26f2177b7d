"""The training text: the target's greedy responses, kept in a file so that a run can resume."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from samewise import Engine
from samewise.args import ServerArgs
from samewise.contracts.errors import RequestError
from samewise.engine.tokenizer import Tokenizer
from samewise.training.prompts import Prompt

MAX_TOKENS = 3072  # of a prompt and its response together


class Response(msgspec.Struct):
    index: int  # of the prompt
    prompt: list[int]
    output: list[int]  # empty if the prompt was too long
    seconds: float  # spent on generating, when this one ended

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


def read_responses(path: Path) -> list[Response]:
    """Those that were written whole. A line that a kill cut short is removed."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = file.read().rpartition(b"\n")
        file.truncate(len(whole[0] + whole[1]))
    return msgspec.json.Decoder(Response).decode_lines(whole[0])


def generate_responses(
    args: ServerArgs, prompts: Sequence[Prompt], max_new_tokens: int, seconds: float, path: Path
) -> list[Response]:
    """Add to the file until it has every prompt, or `seconds` have been spent over all runs."""
    responses = read_responses(path)
    spent = responses[-1].seconds if responses else 0.0
    missing = sorted(set(range(len(prompts))) - {response.index for response in responses})
    if not missing or spent >= seconds:
        return responses

    tokenizer = Tokenizer(args)
    with (
        Engine(args) as engine,
        path.open("ab") as file,
        tqdm(desc="Generating", total=len(prompts), initial=len(responses), unit="prompt") as bar,
    ):
        began = time.monotonic() - spent
        room = min(MAX_TOKENS, engine.get_model_info()["max_model_len"])

        async def respond(index: int) -> None:
            text = tokenizer.render_chat(prompts[index].messages(), {})
            prompt = tokenizer.encode(text, add_special_tokens=False)
            greedy = {"temperature": 0, "max_new_tokens": min(max_new_tokens, room - len(prompt))}
            try:
                result = await engine.async_generate(input_ids=prompt, sampling_params=greedy)
            except RequestError:
                result = {"output_ids": []}
            responses.append(
                Response(index, prompt, result["output_ids"], time.monotonic() - began)
            )
            file.write(msgspec.json.encode(responses[-1]) + b"\n")
            file.flush()
            bar.update()

        timely = (index for index in missing if time.monotonic() - began < seconds)
        asyncio.run(_in_parallel(respond, timely, 64 if args.device == "cpu" else 256))
    return responses


async def _in_parallel(work: Callable[[int], Any], items: Iterator[int], workers: int) -> None:
    async def worker() -> None:
        for item in items:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(workers)))
