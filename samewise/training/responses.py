"""The training text: the target's greedy responses, kept in a file so that a run can resume."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from tqdm import tqdm

from samewise.args import ServerArgs
from samewise.contracts.errors import RequestError
from samewise.contracts.prompts import Prompt
from samewise.engine import Engine
from samewise.engine.tokenizer import Tokenizer

MAX_TOKENS = 3072  # of a prompt and its response together
_AT_ONCE = {"cpu": 64, "cuda": 256}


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
        data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        file.truncate(len(whole))
    return msgspec.json.Decoder(Response).decode_lines(whole)


def generate_responses(
    args: ServerArgs,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    seconds: float,
    path: Path,
) -> list[Response]:
    """Add to the file until it has every prompt, or `seconds` have been spent over all runs.

    `args` are as the user typed them: the engine would take resolved ones for explicit choices.
    """
    responses = read_responses(path)
    spent = responses[-1].seconds if responses else 0.0
    missing = sorted(set(range(len(prompts))) - {response.index for response in responses})
    if not missing or spent >= seconds:
        return responses

    with (
        Engine(args) as engine,
        path.open("ab") as file,
        tqdm(desc="Generating", total=len(prompts), initial=len(responses), unit="prompt") as bar,
    ):
        began = time.monotonic() - spent
        timely = (index for index in missing if time.monotonic() - began < seconds)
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

        async def worker() -> None:
            for index in timely:
                await respond(index)

        async def run(workers: int) -> None:
            await asyncio.gather(*(worker() for _ in range(workers)))

        asyncio.run(run(_AT_ONCE[engine.get_server_info()["device"]]))
    return responses
