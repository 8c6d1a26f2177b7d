"""Output constraints, as the grammars that llguidance enforces in the scheduler."""

import json
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from samewise.contracts.errors import RequestError
from samewise.engine import limits
from samewise.engine.grammar_check import check

# Spaced like json.dumps. Given free whitespace, a model may write nothing else until its limit.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
CONSTRAINTS = ("json_schema", "regex", "choice", "ebnf")


def constraint_grammar(field: str, value: Any) -> str:
    """One of CONSTRAINTS as a valid Lark grammar."""
    match field:
        case "json_schema":
            return schema_grammar(value, field)
        case "regex":
            value = f"start: /{regex_to_lark(value, use_ascii='d')}/"
        case "choice":
            value = "start: " + " | ".join(map(literal, value))
    return _checked(value, field)


def schema_grammar(schema: str | dict[str, Any], field: str) -> str:
    try:
        loaded = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(loaded, dict):
            raise ValueError("a schema must be a JSON object")
        _check_depth(loaded, limits.SCHEMA_DEPTH)
        text = json.dumps({"x-guidance": _JSON_STYLE, **loaded}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{field}: {error}", field) from None
    return _checked(f"start: %json {text}", field)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


@lru_cache(maxsize=8)  # the prompts of a batch share one copy
def assemble(main: str, *parts: tuple[str, str]) -> str:
    """llguidance's form of a Lark grammar, which may refer to each (name, grammar) as @name."""
    grammars = [{"name": name, "lark_grammar": lark} for name, lark in (("main", main), *parts)]
    return json.dumps({"grammars": grammars})


def _check_depth(value: Any, levels_left: int) -> None:
    if isinstance(value, dict | list):
        if levels_left == 0:
            raise ValueError(f"a schema may nest at most {limits.SCHEMA_DEPTH} levels of JSON")
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, levels_left - 1)


@lru_cache(maxsize=128)
def _checked(text: str, field: str) -> str:
    if len(text) > limits.GRAMMAR_LENGTH:
        raise RequestError(f"{field} is longer than {limits.GRAMMAR_LENGTH} characters", field)
    lark, problem = check(text)
    if problem:  # after its first lines, llguidance quotes the whole grammar
        raise RequestError(f"{field} is not valid: {problem[:500]}", field)
    return lark
