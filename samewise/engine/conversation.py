"""Chat messages, and how they become a prompt."""

import contextlib
import json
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
</tool_call>"""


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

    def render(self, tokenizer: Tokenizer, tools: list[dict[str, Any]] | None = None) -> Rendered:
        messages = [message.for_template() for message in self.messages]
        if not tokenizer.template_takes_tools:
            messages, tools = _with_tools_as_text(messages, tools), None
        variables = self.chat_template_kwargs
        if effort := self.reasoning_effort:
            variables = {
                "reasoning_effort": effort,
                "enable_thinking": effort != "none",
            } | variables
        return tokenizer.render_chat(messages, variables, tools, self.continue_final_message)


def _with_tools_as_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None
) -> list[dict[str, Any]]:
    """For a template that would silently drop tools, their calls and their results."""
    turns: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if previous_role == "tool":  # some templates insist that roles alternate
                turns[-1]["content"] += "\n" + content
            else:
                turns.append({"role": "user", "content": content})
        else:
            calls = (_json(call["function"]) for call in message.get("tool_calls", []))
            blocks = [content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turns.append(message | {"content": "\n".join(filter(None, blocks))})
        previous_role = role
    if tools:
        described = "\n".join(_json(tool["function"]) for tool in tools)
        system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        system += _TOOL_INSTRUCTIONS.format(tools=described)
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
