"""The grammar of a chat reply: free reasoning first, then a constrained answer or tool calls."""

import json
from collections.abc import Callable
from typing import Any

from samewise.engine.grammar import assemble, literal, schema_grammar
from samewise.engine.replies.formats import ReasoningFormat, Stage

SplitMarkup = Callable[[str], list[str | int]]


def reply_grammar(
    *,
    answer: str | None,
    schemas: dict[str, dict[str, Any]],
    parallel: bool,
    reasoning: ReasoningFormat | None,
    stage: Stage,
    split_markup: SplitMarkup,
) -> str:
    """Allows the Lark grammar `answer`, or calls of the functions in `schemas` as PLAIN_CALLS."""

    def markup(text: str) -> str:
        pieces = split_markup(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else literal(p) for p in pieces)

    parts = {"answer": answer} if answer else {}
    bodies, rules = ["@answer"] if answer else [], []
    if schemas:
        functions = []
        for number, (name, schema) in enumerate(schemas.items()):
            # Each schema is a grammar of its own, so that its "#" references stay its own.
            parts[f"tool{number}"] = schema_grammar({"type": "object", **schema}, "tools")
            opening = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            functions.append(f"{literal(opening)} @tool{number}")
        rules += [
            f'call: {markup("<tool_call>")} function "}}\\n" {markup("</tool_call>")}',
            f"function: {' | '.join(functions)}",
        ]
        bodies.append(r'call ("\n" call)*' if parallel else "call")

    lead = ""
    if reasoning and stage != "answer":
        # Free text cannot hold a special token. A marker of plain text needs the shortest match.
        lazy = "" if isinstance(split_markup(reasoning.close)[0], int) else "[lazy]"
        rules.append(f"thought{lazy}: /(?s:.*)/ {markup(reasoning.close)}")
        gap = markup(reasoning.between) or r'"\n"? "\n"?'
        lead = f"thought {gap}"
        if stage == "start":
            lead = f"({markup(reasoning.open)} {lead})?"
        lead += " " + markup(reasoning.before_answer)
    return assemble("\n".join([f"start: {lead} ({' | '.join(bodies)})", *rules]), *parts.items())
