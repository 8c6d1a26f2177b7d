"""The names of the output parsers, and the markers by which a chat template calls for each."""

from typing import Literal

ToolCallParser = Literal[
    "none",
    "deepseekv3",
    "gemma4",
    "glm",
    "gpt-oss",
    "lfm2",
    "llama3",
    "minimax-m2",
    "mistral",
    "nemotron",
    "qwen",
    "qwen3_coder",
]
ReasoningParser = Literal["none", "gemma4", "gpt-oss", "mistral", "qwen3"]

# Other engines' names for the same formats.
TOOL_CALL_SYNONYMS = {
    "qwen25": "qwen",
    "hermes": "qwen",
    "glm45": "glm",
    "deepseekv31": "deepseekv3",
    "pythonic": "lfm2",
}
REASONING_SYNONYMS = dict.fromkeys(
    ("deepseek-r1", "deepseek-v3", "glm45", "minimax", "qwen3-thinking"), "qwen3"
)

# The first marker found decides, so a format comes before any whose marker it also uses.
TOOL_CALL_MARKERS = {
    "<|channel|>": "gpt-oss",
    "<|tool_call>": "gemma4",
    "<minimax:tool_call>": "minimax-m2",
    "<arg_key>": "glm",
    "<function=": "qwen3_coder",
    "<TOOLCALL>": "nemotron",
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "<\uff5ctool\u2581sep\uff5c>": "deepseekv3",
    "[TOOL_CALLS]": "mistral",
    "<tool_call>": "qwen",
    "ipython": "llama3",
}
REASONING_MARKERS = {
    "<|channel|>": "gpt-oss",
    "<|channel>": "gemma4",
    "[THINK]": "mistral",
    "<think>": "qwen3",
    "</think>": "qwen3",
}


def recognize(template: str, markers: dict[str, str]) -> str:
    return next((parser for marker, parser in markers.items() if marker in template), "none")
