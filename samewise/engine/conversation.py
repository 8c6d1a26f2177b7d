"""Chat messages, and how they become a prompt."""

import contextlib
import json
from itertools import groupby
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from samewise.engine import limits
from samewise.engine.params import Fields, Items
from samewise.engine.tokenizer import Rendered, Tokenizer

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply with:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>

"""


class _Echoed(Fields):
    """Clients send our own replies back, often with fields of their own added."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError(f"{part['type']!r:.40} is not supported: this model reads only text")
        return part


class FunctionCall(_Echoed):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        if not self.tool_calls:  # templates test for the key
            message.pop("tool_calls", None)
        for call in message.get("tool_calls", []):
            # OpenAI sends arguments as JSON text, and templates expect the object.
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        return message


class Conversation(Fields):
    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None

    def render(
        self, tokenizer: Tokenizer, tools: list[dict[str, Any]] | None = None, tool_format: str = ""
    ) -> Rendered:
        messages = [message.for_template() for message in self.messages]
        # What a template would silently drop is written into the messages' text.
        takes_tools = tokenizer.template_mentions("tools")
        if not takes_tools or not tokenizer.template_mentions("tool_calls"):
            _write_calls_as_text(messages, pythonic=takes_tools and tool_format == "lfm2")
        if not takes_tools:
            messages = _with_results_as_text(messages)
            if tools:  # in the first turn, since some templates refuse a system turn
                described = "\n".join(_json(tool["function"]) for tool in tools)
                first = messages[0]
                first["content"] = _TOOL_INSTRUCTIONS.format(tools=described) + first["content"]
        variables = self.chat_template_kwargs
        if effort := self.reasoning_effort:
            variables = {
                "reasoning_effort": effort,
                "enable_thinking": effort != "none",
            } | variables
        return tokenizer.render_chat(messages, variables, tools, self.continue_final_message)


def _write_calls_as_text(messages: list[dict[str, Any]], pythonic: bool) -> None:
    for message in messages:
        calls = [call["function"] for call in message.pop("tool_calls", [])]
        if calls and pythonic:
            listed = ", ".join(map(_python_call, calls))
            message["content"] += f"<|tool_call_start|>[{listed}]<|tool_call_end|>"
        elif calls:
            blocks = (f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)
            message["content"] = "\n".join([message["content"], *blocks]).lstrip("\n")


def _python_call(call: dict[str, Any]) -> str:
    arguments = call["arguments"]
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{call['name']}({arguments})"


def _with_results_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:  # as one turn, since some templates insist that roles alternate
            blocks = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            turns.append({"role": "user", "content": "\n".join(blocks)})
        else:
            turns += run
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
