"""The command line. Each command parses, then calls; it imports its work only when it runs."""

from importlib import import_module
from typing import Any

import click

from samewise.contracts.errors import SamewiseError


class _Commands(click.Group):
    """Finds each command as `command` in a module of this package, on first use."""

    def __init__(self, *args: Any, modules: dict[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self._modules, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._modules:
            return import_module(f"samewise.cli.{self._modules[cmd_name]}").command
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SamewiseError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    modules={
        "serve": "serve",
        "chat": "chat",
        "batch": "batch",
        "config": "config",
        "bench": "bench",
        "train-draft": "train",
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="samewise")
def main() -> None:
    """An LLM serving engine whose answer depends on the request alone."""


@main.group(
    "eval",
    cls=_Commands,
    modules={"acceptance": "acceptance", "determinism": "determinism", "quality": "quality"},
)
def evaluate() -> None:
    """Measure speculation, determinism or a low-precision scheme."""
