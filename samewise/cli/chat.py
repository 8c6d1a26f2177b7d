import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from samewise.args import ServerArgs
from samewise.cli.options import SERVER_ONLY, server_options
from samewise.contracts.errors import RequestError

if TYPE_CHECKING:
    from samewise.engine import Engine


@click.command()
@server_options(without=SERVER_ONLY)
@click.option("--system", help="A system prompt.")
@click.option("--temperature", type=float, help="[default: the model's]")
@click.option("--max-new-tokens", type=int, help="The longest reply. [default: the room left]")
@click.option("--seed", type=int, help="Repeat a conversation exactly.")
def command(args: ServerArgs, system: str | None, **params: Any) -> None:
    """Talk to a model in the terminal. /clear starts over, Ctrl-C ends a reply, Ctrl-D leaves."""
    from samewise.engine import Engine
    from samewise.engine.params import SamplingParams, parse

    parse(SamplingParams, params)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    with Engine(args) as engine:
        for line in _typed_lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _reply(engine, asked, params)}]
            except RequestError as error:
                click.echo(f"Error: {error} (/clear starts over)", err=True)


def _typed_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _reply(engine: "Engine", messages: list[dict[str, str]], params: dict[str, Any]) -> str:
    text = ""
    with contextlib.suppress(KeyboardInterrupt):
        for chunk in engine.chat(messages, params, stream=True):
            click.echo(chunk["text"][len(text) :], nl=False)
            text = chunk["text"]
    click.echo()
    return text
