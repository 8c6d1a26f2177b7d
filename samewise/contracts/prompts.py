"""Prompt files: one JSON object a line, in the shape of GSM8K, HumanEval or MT-Bench."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from samewise.contracts.errors import ConfigError


@dataclass(frozen=True)
class Prompt:
    turns: tuple[str, ...]  # the user's side of a conversation
    answer: str | None = None  # GSM8K's worked answer, which ends in "#### number"

    def messages(self, replies: tuple[str, ...] = ()) -> list[dict[str, str]]:
        """The conversation up to the user's turn that follows these replies."""
        messages = [{"role": "user", "content": self.turns[0]}]
        for reply, turn in zip(replies, self.turns[1:], strict=False):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": turn}]
        return messages


def read_prompts(path: Path | str, limit: int | None = None) -> list[Prompt]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            prompts = [_parse(line, f"{path}, line {n}") for n, line in islice(lines, limit)]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {error}") from None
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _parse(line: str, place: str) -> Prompt:
    try:
        row: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place} is not JSON: {error}") from None
    match row:
        case {"question": str(text)} | {"prompt": str(text)}:
            answer = row.get("answer")
            return Prompt((text,), None if answer is None else str(answer))
        case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
            return Prompt(tuple(turns))
    raise ConfigError(f'{place} needs a "question" or "prompt" text, or a list of "turns"')
