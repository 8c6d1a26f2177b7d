"""The grammar of a chat reply: free reasoning first, then a constrained answer or tool calls."""

import json
from collections.abc import Callable
from typing import Any

from samewise.engine.grammar import assemble, literal, schema_grammar
from samewise.engine.replies.formats import ReasoningFormat, Stage

SplitMarkup = Callable[[str], list[str | int]]
# Any text. It cannot hold a special token, and under [lazy] it ends at what follows it.
FREE_TEXT = "/(?s:.*)/"


def reply_grammar(
    *,
    answer: str | None,
    schemas: dict[str, dict[str, Any]],
    parallel: bool,
    reasoning: ReasoningFormat | None,
    stage: Stage,
    split_markup: SplitMarkup,
) -> str:
    """Allows an answer, or calls of the functions in `schemas`, written as PLAIN_CALLS.

    `answer` is a Lark grammar, None for no answer, or FREE_TEXT, which may also surround calls.
    """

    def markup(text: str) -> str:
        pieces = split_markup(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else literal(p) for p in pieces)

    parts: dict[str, str] = {}
    rules, bodies = [], []
    if schemas:
        functions = []
        for number, (name, schema) in enumerate(schemas.items()):
            # Each schema is a grammar of its own, so that its "#" references stay its own.
            parts[f"tool{number}"] = _arguments_grammar(schema)
            opening = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            functions.append(f"{literal(opening)} @tool{number}")
        rules.append(f'call: ({" | ".join(functions)}) "}}\\n" {markup("</tool_call>")}')
    marker = markup("<tool_call>")
    if answer == FREE_TEXT:
        # The parser reads text, so a marker that is spelled out opens a call as its token does.
        rules.append(f'spelled[lazy]: {FREE_TEXT} "<tool_call>"')
        opened = f"(spelled | {FREE_TEXT} {marker})" if marker.startswith("<[") else "spelled"
        bodies = [f"({opened} call)* {FREE_TEXT}"] if parallel else [f"{opened} call", FREE_TEXT]
    else:
        if answer:
            parts["answer"] = answer
            bodies.append("@answer")
        if schemas:
            bodies.append(f"{marker} call" + (rf' ("\n" {marker} call)*' if parallel else ""))

    lead = ""
    if reasoning and stage != "answer":
        lazy = "" if isinstance(split_markup(reasoning.close)[0], int) else "[lazy]"
        rules.append(f"thought{lazy}: {FREE_TEXT} {markup(reasoning.close)}")
        gap = markup(reasoning.between) or r'"\n"? "\n"?'
        lead = f"thought {gap}"
        if stage == "start":
            lead = f"({markup(reasoning.open)} {lead})?"
        lead += " " + markup(reasoning.before_answer)
    return assemble("\n".join([f"start: {lead} ({' | '.join(bodies)})", *rules]), *parts.items())


def _arguments_grammar(schema: dict[str, Any]) -> str:
    # An empty list of parameters means none, though as a schema it would allow any.
    takes_none = schema.get("properties") == {} and not schema.get("required")
    closed = {"additionalProperties": False} if takes_none else {}
    return schema_grammar({"type": "object", **closed, **schema}, "tools")
