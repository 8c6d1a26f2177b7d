"""The markup in a chat reply: reasoning and tool calls."""

from samewise.engine.replies.constraints import FREE_TEXT, reply_grammar
from samewise.engine.replies.formats import (
    PLAIN_CALLS,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ToolFormat,
)
from samewise.engine.replies.parser import Call, ReplyParser

__all__ = [
    "FREE_TEXT",
    "PLAIN_CALLS",
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "Call",
    "ReplyParser",
    "ToolFormat",
    "reply_grammar",
]
