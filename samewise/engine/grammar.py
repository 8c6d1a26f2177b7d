"""Output constraints, as the grammars that llguidance enforces in the scheduler."""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from samewise.contracts.errors import RequestError
from samewise.engine import limits
from samewise.engine.params import SamplingParams

# Spaced like json.dumps. Given free whitespace, a model may write nothing else until its limit.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CONSTRAINTS = ("json_schema", "regex", "choice", "ebnf")


def constraint(params: SamplingParams) -> str | None:
    """The request's constraint as a valid Lark grammar."""
    given = [name for name in _CONSTRAINTS if getattr(params, name) is not None]
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}", given[1])
    if params.json_schema is not None:
        return schema_grammar(params.json_schema, "json_schema")
    if params.regex is not None:
        return _checked(f"start: /{regex_to_lark(params.regex, use_ascii='d')}/", "regex")
    if params.choice is not None:
        return _checked("start: " + " | ".join(map(literal, params.choice)), "choice")
    if params.ebnf is not None:
        try:
            lark = any_to_lark(params.ebnf)
        except Exception as error:  # the converter raises nothing narrower
            raise RequestError(f"ebnf is neither Lark nor GBNF: {error}", "ebnf") from None
        return _checked(lark, "ebnf")
    return None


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


def assemble(main: str, parts: dict[str, str] | None = None) -> str:
    """llguidance's form of a Lark grammar that may refer to others as @name."""
    grammars = {"main": main, **(parts or {})}
    return json.dumps({"grammars": [{"name": n, "lark_grammar": g} for n, g in grammars.items()]})


def _check_depth(value: Any, levels_left: int) -> None:
    if isinstance(value, dict | list):
        if levels_left == 0:
            raise ValueError(f"a schema may nest at most {limits.SCHEMA_DEPTH} levels of JSON")
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, levels_left - 1)


def _checked(lark: str, field: str) -> str:
    if len(lark) > limits.GRAMMAR_LENGTH:
        raise RequestError(f"{field} is longer than {limits.GRAMMAR_LENGTH} characters", field)
    if problem := LLMatcher.validate_grammar(assemble(lark)):
        # After its first lines llguidance quotes the whole grammar.
        raise RequestError(f"{field} is not valid: {problem[:500]}", field)
    return lark
