"""How each family marks its reasoning and its tool calls."""

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, Literal

# "start": the model may yet open its reasoning.
Stage = Literal["start", "reasoning", "answer"]
Tools = list[dict[str, Any]]
# Reads a block, from its opening marker to just before its closing one, into dicts that have a
# name and arguments.
Decoder = Callable[[str, Tools], list[dict[str, Any]]]


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    framing: tuple[str, ...] = ()  # markup around the answer, which is dropped
    before_answer: str = ""  # what a constrained answer must follow
    between: str = ""  # what stands between the reasoning and that

    def stage_after(self, prompt: str) -> Stage:
        """A template may open the reasoning itself, or open and close it to switch it off."""
        tail = prompt.rstrip()
        if tail.endswith(self.open.rstrip()):
            return "reasoning"
        return "answer" if tail.endswith(self.close) else "start"


@dataclass(frozen=True)
class ToolFormat:
    opens: tuple[str, ...]
    close: str | None  # None: a block runs to the end of the reply
    decode: Decoder
    inner: str = ""  # markup inside a block, which may be special tokens
    framing: tuple[str, ...] = ()


def _json_calls(block: str, _: Tools) -> list[dict[str, Any]]:
    """Objects or lists of them, after any marker, and perhaps separated by semicolons."""
    text = re.sub(r"^(<[^>]+>|\[TOOL_CALLS])", "", block).strip()
    calls = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        calls += value if isinstance(value, list) else [value]
        text = text[end:].lstrip("; \n")
    return calls


class _JsonConstants(ast.NodeTransformer):
    """Models mix true, false and null into Python. Any other name fails."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _python_calls(block: str, _: Tools) -> list[dict[str, Any]]:
    calls: Any = ast.parse(block.partition(">")[2].strip(), mode="eval").body
    if any(call.args for call in calls.elts):
        raise ValueError("positional arguments have no names")
    return [
        {
            "name": ast.unparse(call.func),
            "arguments": {
                word.arg: ast.literal_eval(_JsonConstants().visit(word.value))
                for word in call.keywords
            },
        }
        for call in calls.elts
    ]


def _named(start: str, end: str | None, content: str, **content_args: Any) -> Decoder:
    """Calls whose name is captured by `start`. transformers reads the arguments that follow,
    and gives them the types that the tool's schema asks for."""
    field = {
        "open_pattern": start,
        **({"close_pattern": end} if end else {}),
        "repeats": True,
        "content": content,
        "content_args": content_args,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    template = {"start_anchor": "\0", "fields": {"calls": field}}

    def decode(block: str, tools: Tools) -> list[dict[str, Any]]:
        from transformers.utils.chat_parsing import parse_response

        typed = [_without_references(tool["function"]) for tool in tools]
        calls = parse_response(block, template, prefix="", tools=typed)["calls"]
        return [call["function"] for call in calls]

    return decode


def _without_references(function: dict[str, Any]) -> dict[str, Any]:
    """transformers follows no $ref, and would leave a nested model's value as text."""
    root = function.get("parameters", {})

    def follow(schema: Any) -> Any:
        match schema:
            case {"$ref": str(pointer)}:
                with suppress(LookupError, TypeError):
                    return reduce(getitem, pointer.split("/")[1:], root)
            case {"anyOf": list(choices)}:
                return {"anyOf": [follow(choice) for choice in choices]}
        return schema

    properties = {name: follow(schema) for name, schema in root.get("properties", {}).items()}
    return {"function": {"name": function["name"], "parameters": {"properties": properties}}}


_NAME = r"(?P<name>[\w.:/-]+)"
_mistral_named = _named(
    rf"\[TOOL_CALLS]{_NAME}(?:\[CALL_ID]\w+)?\[ARGS]", r"(?=\[TOOL_CALLS])", "json"
)


def _mistral_calls(block: str, tools: Tools) -> list[dict[str, Any]]:
    listed = block.removeprefix("[TOOL_CALLS]").lstrip().startswith("[")
    return (_json_calls if listed else _mistral_named)(block, tools)


# Also what any model is made to write when a grammar forces a call.
PLAIN_CALLS = ToolFormat(("<tool_call>",), "</tool_call>", _json_calls)

TOOL_FORMATS = {
    "qwen": PLAIN_CALLS,
    "nemotron": ToolFormat(("<TOOLCALL>",), "</TOOLCALL>", _json_calls),
    "llama3": ToolFormat(("<|python_tag|>", '{"name":', '{"type": "function"'), None, _json_calls),
    "mistral": ToolFormat(("[TOOL_CALLS]",), None, _mistral_calls, inner="[CALL_ID][ARGS]"),
    "lfm2": ToolFormat(("<|tool_call_start|>",), "<|tool_call_end|>", _python_calls),
    "qwen3_coder": ToolFormat(
        ("<tool_call>",),
        "</tool_call>",
        _named(
            f"<function={_NAME}>",
            r"</function>\s*(?=<function=|\Z)",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    "glm": ToolFormat(
        ("<tool_call>",),
        "</tool_call>",
        _named(
            rf"^<tool_call>\s*{_NAME}",
            None,
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        inner="<arg_key></arg_key><arg_value></arg_value>",
    ),
    "minimax-m2": ToolFormat(
        ("<minimax:tool_call>",),
        "</minimax:tool_call>",
        _named(
            f'<invoke name="{_NAME}">',
            "</invoke>",
            "xml-inline",
            tag_pattern=r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>',
        ),
    ),
    "deepseekv3": ToolFormat(  # V3 fences its arguments, and V3.1 does not
        ("<｜tool▁call▁begin｜>",),
        "<｜tool▁call▁end｜>",
        _named(
            rf"｜>(?|function<｜tool▁sep｜>{_NAME}\n```json|{_NAME}<｜tool▁sep｜>)",
            r"```\s*\Z",
            "json",
        ),
        inner="<｜tool▁sep｜>",
        framing=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>",),
        "<tool_call|>",
        _named(
            rf"^<\|tool_call>call:{_NAME}",
            None,
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        inner='<|"|>',
    ),
    "gpt-oss": ToolFormat(  # the recipient stands either after the channel or before it
        ("<|channel|>commentary to=", "<|channel|>analysis to=", " to=functions."),
        "<|call|>",
        _named(rf"^[^=]*=(?:functions\.)?{_NAME}.*?<\|message\|>", None, "json"),
        inner="<|constrain|><|message|>",
    ),
}

REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "gpt-oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        framing=(
            "<|start|>assistant",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
        ),
        before_answer="<|channel|>final<|message|>",
        between="<|start|>assistant",
    ),
}
