"""Every route. Each hands its body to the engine layer and sends back what it gets."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field

from samewise.contracts.errors import RequestError
from samewise.engine import Frontend, info, native
from samewise.engine.conversation import Conversation, Message
from samewise.engine.openai.chat import ChatExchange
from samewise.engine.openai.completions import CompletionExchange
from samewise.engine.openai.protocol import ChatRequest, CompletionRequest
from samewise.engine.params import (
    Fields,
    Items,
    Name,
    SamplingParams,
    Texts,
    TokenIdLists,
    TokenIds,
    parse,
)
from samewise.server.metrics import render_metrics
from samewise.server.responses import Generated, json_response


class GenerateRequest(native.Options):
    text: str | Texts | None = None
    input_ids: TokenIds | TokenIdLists | None = None
    sampling_params: SamplingParams | Items[SamplingParams] | None = None


class TokenizeRequest(Fields):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Items[Message] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class DetokenizeRequest(Fields):
    model: str = ""
    tokens: TokenIds
    skip_special_tokens: bool = False


class AbortRequest(Fields):
    rid: Name | None = None
    abort_all: bool = False


def add_openai_routes(app: FastAPI, frontend: Frontend) -> None:
    started = int(time.time())

    def model_card() -> dict[str, Any]:
        return {
            "id": frontend.context.args.served_model_name,
            "object": "model",
            "created": started,
            "owned_by": "samewise",
            "max_model_len": frontend.intake.room,
        }

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        frontend.check_room(request.n)
        return Generated(lambda: CompletionExchange(frontend, request), request.stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        frontend.check_room(request.n)
        return Generated(lambda: ChatExchange(frontend, request), request.stream)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(model_card())


def add_native_routes(app: FastAPI, frontend: Frontend) -> None:
    @app.post("/generate")
    async def generate(request: GenerateRequest) -> Response:
        frontend.check_room(1)
        given = (request.text, request.input_ids, request.sampling_params)
        return Generated(lambda: native.Call.generate(frontend, *given, request), request.stream)

    @app.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        tokens = await asyncio.to_thread(_tokenize, frontend, request)
        room = frontend.intake.room
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": room})

    @app.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        frontend.intake.check_ids(request.tokens, "tokens")
        decode = frontend.intake.tokenizer.decode
        text = await asyncio.to_thread(decode, request.tokens, request.skip_special_tokens)
        return json_response({"text": text, "prompt": text})  # SGLang's name, and vLLM's

    @app.post("/abort_request")
    async def abort_request(request: AbortRequest) -> Response:
        if (request.rid is None) != request.abort_all:
            raise RequestError("give either rid or abort_all", "rid")
        return json_response({"aborted": frontend.abort(request.rid)})

    @app.post("/flush_cache")
    @app.get("/flush_cache", include_in_schema=False)
    async def flush_cache() -> Response:
        await frontend.flush_cache()
        return json_response({"success": True})

    @app.get("/health")
    async def health() -> Response:
        frontend.check_alive()
        return json_response({"status": "ok"})

    @app.get("/health_generate")
    async def health_generate() -> Response:
        params = {"max_new_tokens": 1, "sampling_seed": 0}
        await native.Call.generate(frontend, None, [0], params, native.Options()).results()
        return json_response({"status": "ok"})

    @app.get("/server_info")
    @app.get("/get_server_info", include_in_schema=False)
    async def server_info() -> Response:
        return json_response(await info.server_info(frontend))

    @app.get("/model_info")
    @app.get("/get_model_info", include_in_schema=False)
    async def model_info() -> Response:
        return json_response(info.model_info(frontend))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = render_metrics(frontend, await frontend.stats())
        return Response(text, media_type=CONTENT_TYPE_LATEST)


def _tokenize(frontend: Frontend, request: TokenizeRequest) -> list[int]:
    intake, text = frontend.intake, request.prompt
    if (text is None) == (request.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    if text is not None:
        return intake.encode(text, request.add_special_tokens)
    stated = {"messages": request.messages, "chat_template_kwargs": request.chat_template_kwargs}
    return intake.encode(parse(Conversation, stated).render(intake.tokenizer), False)
