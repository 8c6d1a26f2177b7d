"""Flags of the commands that measure a running server."""

import json
from collections.abc import Callable
from typing import Any

import click

from samewise.args.server_args import FIELDS

_DEFAULT_URL = f"http://{FIELDS['host'].default}:{FIELDS['port'].default}"

key_option = click.option(
    "--api-key", envvar=FIELDS["api_key"].option.envvar, show_envvar=True, help="The server's key."
)


def json_object(_: click.Context, __: click.Parameter, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise click.BadParameter("it must be a JSON object")
    return value


def remote_options(api: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    options = [
        click.option("--url", default=_DEFAULT_URL, help="An OpenAI-compatible server."),
        key_option,
        click.option("--model", help="The model's name.  [default: the first that is listed]"),
        click.option("--api", type=click.Choice(["chat", "completions"]), default=api),
        click.option("--temperature", type=click.FloatRange(0), default=0.0),
        click.option(
            "--extra-body",
            default="{}",
            callback=json_object,
            help="JSON fields to add to each request; null removes one.",
        ),
    ]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate
