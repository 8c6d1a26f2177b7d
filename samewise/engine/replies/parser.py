"""Sorts a reply's text into reasoning, content and tool calls as it arrives."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samewise.engine.replies.formats import ReasoningFormat, Stage, ToolFormat, Tools
from samewise.engine.scanner import Scanner

# What decoding a model's malformed call can raise.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class _Prose:
    """Text without the whitespace that only sets markup apart from it."""

    def __init__(self) -> None:
        self.begun = False
        self._beside_markup = False
        self._space = ""

    def add(self, text: str) -> str:
        if self._beside_markup:
            text = text.lstrip()
        if not (body := text.rstrip()):
            self._space += text
            return ""
        released, self._space = self._space + body, text[len(body) :]
        self.begun, self._beside_markup = True, False
        return released

    def meet_markup(self) -> None:
        self._beside_markup = True
        if not self.begun:
            self._space = ""

    def end(self) -> str:
        return "" if self._beside_markup else self._space


class ReplyParser:
    """The parts add up to the same reply however the text is split. A call is given whole."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        stage: Stage,
        calls: ToolFormat | None,
        tools: Tools,
    ) -> None:
        self._calls = calls
        self._tools = tools
        self._reasoning_open = reasoning.open if reasoning and stage == "start" else None
        self._reasoning_close = [reasoning.close] if reasoning else []
        self._call_close = [calls.close] if calls and calls.close else []
        self._markers = [
            *([self._reasoning_open] if self._reasoning_open else []),
            *(reasoning.framing if reasoning else ()),
            *(calls.opens + calls.framing if calls else ()),
        ]
        self._reasoning, self._content = _Prose(), _Prose()
        self._block: list[str] = []  # the call being read
        self._enter("reasoning" if stage == "reasoning" else "content")

    @property
    def markup(self) -> str:
        """All that the parser must get to see, special tokens or not."""
        inner = self._calls.inner if self._calls else ""
        return "".join([*self._markers, *self._reasoning_close, *self._call_close, inner])

    def feed(self, text: str) -> Parts:
        if not (self._markers or self._reasoning_close):
            return Parts(content=text)  # a plain chat, which has no markup to look for
        parts = Parts()
        while text:
            before, marker, text = self._scanner.feed(text)
            self._add(before, parts)
            if marker:
                self._meet(marker, parts)
        return parts

    def finish(self, text: str, cut: bool) -> Parts:
        """A call that was cut short is dropped. One that is merely malformed becomes content."""
        parts = self.feed(text)
        held = self._scanner.flush()
        if not (cut and len(held) > 1 and held[0] in "<["):  # markup that the cut has broken
            self._add(held, parts)
        if self._region == "call" and not cut and not self._decode(parts):
            parts.content += self._content.add("".join(self._block))
        parts.content += self._content.end()
        return parts

    def _enter(self, region: str) -> None:
        self._region = region
        closes = {"reasoning": self._reasoning_close, "call": self._call_close}
        self._scanner = Scanner(closes.get(region, self._markers))
        if region == "reasoning":
            self._reasoning.meet_markup()
            self._content.meet_markup()

    def _add(self, text: str, parts: Parts) -> None:
        if self._region == "call":
            self._block.append(text)
        elif self._region == "reasoning":
            parts.reasoning += self._reasoning.add(text)
        else:
            parts.content += self._content.add(text)

    def _meet(self, marker: str, parts: Parts) -> None:
        if self._region == "reasoning":
            self._enter("content")
        elif self._region == "call":
            if self._decode(parts):
                self._enter("content")
            else:  # the marker may stand inside a string
                self._block.append(marker)
        elif marker == self._reasoning_open:
            if self._content.begun:  # the answer is only talking about it
                self._add(marker, parts)
            else:
                self._enter("reasoning")
        else:
            self._content.meet_markup()
            if self._calls and marker in self._calls.opens:
                self._block = [marker]
                self._enter("call")

    def _decode(self, parts: Parts) -> bool:
        assert self._calls
        try:
            calls = [self._call(c) for c in self._calls.decode("".join(self._block), self._tools)]
        except _MALFORMED:
            return False
        parts.calls += calls
        return bool(calls)

    def _call(self, stated: dict[str, Any]) -> Call:
        name, arguments = stated["name"], stated.get("arguments", stated.get("parameters"))
        if arguments is None and any(tool["function"]["name"] == name for tool in self._tools):
            arguments = {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # a JSON escape can spell a lone surrogate, which cannot be sent
        return Call(name, text)
