"""How a field of ServerArgs is declared and checked. Flags and their docs derive from this."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from samewise.contracts.errors import ConfigError

_LARGEST = 2**63 - 1  # that the message to the scheduler can carry


@dataclass(frozen=True, kw_only=True)
class Option:
    section: "Section"
    help: str
    automatic: str | None = None  # how rules choose the value; None if they may not
    minimum: float = 0
    maximum: float = _LARGEST
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # other names of the field
    envvar: str | None = None
    secret: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    changes_answers: bool = False  # so a batch job cannot resume with other values

    def option(self, default: Any, help: str, **details: Any) -> Any:
        option = Option(section=self, help=help, **details)
        return dataclasses.field(
            default=default, repr=not option.secret, metadata={"option": option}
        )

    def resolvable(self, help: str, automatic: str, **details: Any) -> Any:
        """A field that is None until a rule fills it. Its annotation is the resolved type."""
        return self.option(None, help, automatic=automatic, **details)


@dataclass(frozen=True)
class Field:
    name: str
    type: Any  # without None
    default: Any
    option: Option

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def is_number(self) -> bool:
        return self.type in (int, float)

    def clean(self, value: Any) -> Any:
        """The value in its one spelling, or None if it is left open."""
        if value is None or (self.option.automatic and value == "auto"):
            value = self.default
        if value is None:
            return None
        if value is dataclasses.MISSING:
            raise ConfigError(f"{flag(self.name)} is required")
        if value == "":  # most often a shell variable that was not set
            raise ConfigError(f"{flag(self.name)} is empty")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.choices:
            return self._choice(value)
        if self.is_number:
            return self._number(value)
        try:
            if get_origin(self.type) is dict and isinstance(value, str):
                value = json.loads(value)
            return msgspec.convert(value, self.type)
        except (json.JSONDecodeError, msgspec.ValidationError) as error:
            raise ConfigError(f"{flag(self.name)} is not valid: {error}") from None

    def _number(self, value: Any) -> float:
        try:
            number = self.type(value) if isinstance(value, str) else value
            number = msgspec.convert(number, self.type)
        except (ValueError, msgspec.ValidationError):
            kind = "a whole number" if self.type is int else "a number"
            raise ConfigError(f"{flag(self.name)} takes {kind}, not {value!r}") from None
        low, high = self.option.minimum, self.option.maximum
        if not number >= low:  # and not NaN
            raise ConfigError(f"{flag(self.name)} must be at least {low}, not {number}")
        if number > high:
            raise ConfigError(f"{flag(self.name)} must be at most {high}, not {number}")
        return number

    def _choice(self, value: Any) -> str:
        spellings = {choice.lower(): choice for choice in self.choices} | dict(self.option.synonyms)
        if (choice := spellings.get(str(value).lower())) is None:
            listed = ", ".join(self.choices)
            raise ConfigError(f"{flag(self.name)} takes one of {listed}, not {value!r}")
        return choice


@cache
def fields_of(arguments: type) -> dict[str, Field]:
    return {
        field.name: Field(
            field.name, _without_none(field.type), field.default, field.metadata["option"]
        )
        for field in dataclasses.fields(arguments)
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(name: str, value: object) -> str:
    """A setting as it would be typed."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {value}"


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (part for part in get_args(annotation) if part is not NoneType)
    return annotation
