"""An LLM serving engine whose answer depends on the request alone."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samewise.engine import Engine

__all__ = ["Engine"]


def __getattr__(name: str) -> object:
    # Lazy, because the scheduler process and `samewise --help` import this package too.
    if name == "Engine":
        from samewise.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
