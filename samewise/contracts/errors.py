"""Errors whose message is written for the user."""


class SamewiseError(Exception):
    """The message names the cause and the remedy, so it is shown without a traceback."""


class ConfigError(SamewiseError, ValueError):
    """The arguments, the checkpoint or the machine cannot give a working engine."""


class RequestError(SamewiseError, ValueError):
    """One request cannot be served. Others are unaffected."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class OverloadedError(SamewiseError):
    """The queue is full; the same request may succeed later."""


class EngineDeadError(SamewiseError, RuntimeError):
    """The scheduler process has ended."""
