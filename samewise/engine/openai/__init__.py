"""OpenAI's requests and responses, apart from HTTP, so that batch jobs share them."""

import asyncio
from typing import Any

from samewise.contracts.errors import EngineDeadError, OverloadedError, RequestError, SamewiseError
from samewise.engine.frontend import Frontend
from samewise.engine.openai.chat import ChatExchange
from samewise.engine.openai.completions import CompletionExchange
from samewise.engine.openai.protocol import ChatRequest, CompletionRequest
from samewise.engine.params import parse

_ROUTES: dict[str, tuple[Any, Any]] = {
    "/v1/completions": (CompletionRequest, CompletionExchange),
    "/v1/chat/completions": (ChatRequest, ChatExchange),
}
_STATUSES = {RequestError: 400, OverloadedError: 429, EngineDeadError: 503}


async def answer(frontend: Frontend, url: str, body: Any) -> dict[str, Any]:
    """The whole response to a request body. Raises SamewiseError."""
    if url not in _ROUTES:
        raise RequestError(f"url must be {' or '.join(_ROUTES)}", "url")
    model, exchange_type = _ROUTES[url]
    exchange = await asyncio.to_thread(lambda: exchange_type(frontend, parse(model, body)))
    return await exchange.results()


def describe_error(error: SamewiseError) -> tuple[int, dict[str, Any]]:
    """An error's HTTP status and response body."""
    status = _STATUSES.get(type(error), 500)
    return status, error_body(status, str(error), getattr(error, "field", None))


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": str(status)}}
