"""Flags derived from ServerArgs, for every command that starts or describes an engine."""

import functools
import logging
from collections.abc import Callable, Collection
from dataclasses import MISSING
from pathlib import Path
from typing import Any

import click

from samewise.args import ServerArgs
from samewise.args.fields import Field, flag
from samewise.args.server_args import FIELDS

Command = Callable[..., Any]

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

# What means nothing without an HTTP server.
SERVER_ONLY = ("host", "port", "api_key", "max_queued_requests")


def server_options(
    function: Command | None = None, *, without: Collection[str] = (), optional: bool = False
) -> Any:
    """Give a command the engine's flags, and pass it their values as `args`.

    `without` names fields or sections to leave out. If `optional`, `args` is None when there is
    no --model-path.
    """
    if function is None:
        return functools.partial(server_options, without=without, optional=optional)
    fields = [f for f in FIELDS.values() if not {f.name, f.option.section.title} & set(without)]

    @functools.wraps(function)
    def command(**values: Any) -> Any:
        typed = {field.name: values.pop(field.name) for field in fields}
        given = {name: value for name, value in typed.items() if value is not None}
        if optional and "model_path" not in given:
            if given:
                raise click.UsageError(f"{flag(next(iter(given)))} needs --model-path")
            return function(args=None, **values)
        args = ServerArgs.from_keywords(**given)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("samewise").setLevel(args.log_level.upper())
        return function(args=args, **values)

    # click lists the options in reverse, so these go first to be shown after the command's own.
    own = getattr(function, "__click_params__", [])
    derived = [_option(field, optional) for field in reversed(fields)]
    command.__click_params__ = [*derived, *own]  # type: ignore[attr-defined]
    return command


def spellings(field: Field) -> list[str]:
    """A field's flags. A switch that a rule may turn on has a negative form as well."""
    if field.type is bool and field.option.automatic:
        return [f"{flag(field.name)}/{flag('no_' + field.name)}"]
    return [flag(name) for name in (field.name, *field.option.aliases)]


def describe_default(field: Field) -> str | None:
    if field.option.automatic:
        return field.option.automatic
    if field.default is MISSING or field.default is None or field.type is bool:
        return None
    return f"`{field.default}`"


def _option(field: Field, optional: bool) -> click.Option:
    """Values pass as text. ServerArgs parses and checks them, as it does for the Engine."""
    text = field.option.help
    if field.choices:
        text += f" One of {', '.join(field.choices)}."
    if default := describe_default(field):
        text += f" [default: {default}]"
    return click.Option(
        [field.name, *spellings(field)],
        type=bool if field.type is bool else str,
        metavar="NUMBER" if field.is_number else None,
        is_flag=field.type is bool or None,
        help=text.replace("`", ""),
        envvar=field.option.envvar,
        show_envvar=True,
        **({"required": True} if field.default is MISSING and not optional else {"default": None}),
    )
