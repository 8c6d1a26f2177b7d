"""The resolved arguments, and the one place where a process publishes them."""

from typing import Any

from msgspec import Struct

from samewise.args.server_args import FIELDS, ServerArgs
from samewise.contracts.platform import Platform


class ModelConfig(Struct, frozen=True, kw_only=True):
    folder: str
    architecture: str
    config: dict[str, Any]  # the text model's, with transformers' defaults filled in
    raw: dict[str, Any]  # config.json, after --json-model-override-args
    generation: dict[str, Any] = {}  # generation_config.json


class Context(Struct, frozen=True, kw_only=True):
    args: ServerArgs  # with every resolvable field filled in
    sources: dict[str, str]  # for each field: "user", "default", or the rule that chose it
    platform: Platform
    model: ModelConfig
    draft: ModelConfig | None = None

    def shown_args(self) -> dict[str, Any]:
        """The arguments with secrets masked, for logs and the API."""
        values = {name: getattr(self.args, name) for name in FIELDS}
        return values | {n: "***" for n, f in FIELDS.items() if f.option.secret and values[n]}


_published: Context | None = None


def publish(context: Context) -> None:
    """Fix the context of this scheduler or rank process."""
    global _published
    if _published is not None:
        raise RuntimeError("this process has published its context already")
    _published = context


def current() -> Context:
    if _published is None:
        raise RuntimeError("this process has not published a context")
    return _published
