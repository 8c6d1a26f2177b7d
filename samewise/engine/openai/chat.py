"""/v1/chat/completions."""

import hashlib
import json
from typing import NamedTuple

from samewise.contracts.errors import RequestError
from samewise.engine.frontend import Frontend
from samewise.engine.generation import Delta
from samewise.engine.openai.exchange import Exchange, Json
from samewise.engine.openai.protocol import ChatRequest, Function, Tool
from samewise.engine.replies import (
    FREE_TEXT,
    PLAIN_CALLS,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Call,
    ReplyParser,
    ToolFormat,
    reply_grammar,
)


class ChatExchange(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, request: ChatRequest) -> None:
        intake, args = frontend.intake, frontend.context.args
        tokenizer = intake.tokenizer
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs: true", "top_logprobs")
        functions = _callable_functions(request)
        tools = [tool.model_dump(exclude_none=True) for tool in request.tools if functions]
        prompt = request.render(tokenizer, tools or None, args.tool_call_parser or "")
        reasoning = REASONING_FORMATS.get(args.reasoning_parser or "")
        stage = reasoning.stage_after(prompt) if reasoning else "answer"

        calls: ToolFormat | None = PLAIN_CALLS  # as `render` asks where a template has no tools
        if tokenizer.template_mentions("tools"):
            calls = TOOL_FORMATS.get(args.tool_call_parser or "")
        grammar = None
        if allowed := _allowed_reply(request, functions, calls):
            calls = PLAIN_CALLS  # the only format that the grammar writes
            grammar = reply_grammar(
                answer=allowed.answer,
                schemas=allowed.schemas,
                parallel=request.parallel_tool_calls and not isinstance(request.tool_choice, Tool),
                reasoning=reasoning,
                stage=stage,
                split_markup=tokenizer.split_markup,
            )
        if functions and calls is None:
            raise RequestError(
                "this model's tool calls are in no known format: start with --tool-call-parser, "
                'or send tool_choice "required"',
                "tool_choice",
            )

        self._parsers = [
            ReplyParser(reasoning, stage, calls if functions else None, tools)
            for _ in range(request.n)
        ]
        generations = intake.prepare(
            prompt,
            request,
            top_logprobs=request.top_logprobs if request.logprobs else None,
            assembled_grammar=grammar,
            markup=self._parsers[0].markup,
        )
        super().__init__(frontend, request, generations)
        self._request = request
        self._calls_made = [0] * request.n

    def _write(self, index: int, delta: Delta, streamed: bool) -> Json | None:
        finish = self._generations[index].finish
        parser = self._parsers[index]
        parts = (
            parser.finish(delta.text, finish.reason != "stop")
            if finish
            else parser.feed(delta.text)
        )
        message: Json = {"role": "assistant", "content": ""} if delta.first else {}
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        for call in parts.calls:
            if self._request.parallel_tool_calls or not self._calls_made[index]:
                message.setdefault("tool_calls", []).append(self._call(index, call, streamed))
        if not message and self._is_silent(index, delta):
            return None
        if not streamed and parts.calls and not parts.content:
            message["content"] = None
        logprobs = self._logprobs(delta) if self._request.logprobs else None
        choice = {"delta" if streamed else "message": message, "logprobs": logprobs}
        if finish and finish.reason == "stop" and self._calls_made[index]:
            return choice | {"finish_reason": "tool_calls"}
        return choice

    def _call(self, index: int, call: Call, streamed: bool) -> Json:
        number, command = self._calls_made[index], self._generations[index].command
        self._calls_made[index] += 1
        # The same request gets the same ids. Mistral's templates insist on nine characters.
        origin = json.dumps([command.sampling.seed, command.prompt, index, number])
        return {
            **({"index": number} if streamed else {}),
            "id": hashlib.sha256(origin.encode()).hexdigest()[:9],
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, delta: Delta) -> Json:
        def entry(value: float, token: int) -> Json:
            raw = self._intake.token_bytes(token)
            return {"token": self._token_name(token), "logprob": value, "bytes": list(raw)}

        return {
            "content": [
                entry(score.value, token) | {"top_logprobs": [entry(*top) for top in score.top]}
                for token, score in zip(delta.tokens, delta.logprobs, strict=True)
            ]
        }


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice = request.tool_choice
    functions = [] if choice == "none" else [tool.function for tool in request.tools]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise RequestError("tool_choice asks for a function that is not in tools", "tool_choice")
    return functions


class _Allowed(NamedTuple):
    answer: str | None
    schemas: dict[str, Json]


def _allowed_reply(
    request: ChatRequest, functions: list[Function], own_calls: ToolFormat | None
) -> _Allowed | None:
    """What a grammar must hold the reply to. None leaves the model free."""
    schemas = {function.name: function.parameters for function in functions}
    constraint = request.constraint
    if request.tool_choice not in ("none", "auto"):
        return _Allowed(None, schemas)
    if constraint:
        return _Allowed(constraint, schemas)
    # The grammar takes over where the model opens a call, so it must open them as PLAIN_CALLS.
    if own_calls and own_calls.opens == PLAIN_CALLS.opens and any(f.strict for f in functions):
        return _Allowed(FREE_TEXT, {f.name: f.parameters if f.strict else {} for f in functions})
    return None
