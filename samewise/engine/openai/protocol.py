"""OpenAI's request bodies. They take every native sampling parameter as well."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from samewise.engine import limits
from samewise.engine.conversation import Conversation
from samewise.engine.params import (
    Count,
    Fields,
    Items,
    Name,
    SamplingParams,
    Texts,
    TokenIdLists,
    TokenIds,
    TopLogprobs,
)


class StreamOptions(Fields):
    model_config = ConfigDict(extra="ignore")
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAIRequest(SamplingParams):
    IGNORED = SamplingParams.IGNORED | {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "priority"),
    }
    NEUTRAL: ClassVar = {
        "best_of": 1,
        "suffix": "",
        "use_beam_search": False,
        "modalities": ["text"],
        # SGLang's gateway adds these to every request.
        "separate_reasoning": True,
        "stream_reasoning": True,
        "return_hidden_states": False,
    }

    model: str = ""  # a server has one model, so any name means that one
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    rid: Name | None = None

    @model_validator(mode="after")
    def _use_native_names(self) -> Self:
        lengths = (self.max_completion_tokens, self.max_tokens, self.max_new_tokens)
        self.max_new_tokens = next((length for length in lengths if length is not None), None)
        self.min_new_tokens = self.min_tokens or self.min_new_tokens
        wanted = self.response_format
        if wanted and wanted.type != "text":
            if self.json_schema is not None:
                raise ValueError("give only one of response_format and json_schema")
            if wanted.type == "json_object":
                self.json_schema = {"type": "object"}
            elif wanted.json_schema:
                self.json_schema = wanted.json_schema.definition
            else:
                raise ValueError("response_format.json_schema is missing")
        return self


class CompletionRequest(OpenAIRequest):
    prompt: str | TokenIds | Texts | TokenIdLists = Field(union_mode="smart")
    echo: bool = False
    logprobs: TopLogprobs | None = None


class Function(Fields):
    model_config = ConfigDict(extra="ignore")
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = Field(default=False, exclude=True)  # not shown to the model


class Tool(Fields):
    model_config = ConfigDict(extra="ignore")
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(OpenAIRequest, Conversation):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[Tool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
