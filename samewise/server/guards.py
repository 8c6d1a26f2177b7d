"""What every request passes before a route sees it."""

import hmac
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from samewise.engine import limits
from samewise.server.responses import error_response


class RequireKey:
    """Guards every path, known or not, so that a new route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = hmac.compare_digest(token.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not matches:
                refusal = error_response(401, "send the API key as 'Authorization: Bearer KEY'")
                refusal.headers["WWW-Authenticate"] = "Bearer"
                return await refusal(scope, receive, send)
        await self._app(scope, receive, send)


class _BoundedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            declared, body = int(self.headers.get("content-length", 0)), bytearray()
            self._check_size(declared)
            async for chunk in self.stream():
                body += chunk
                self._check_size(len(body))
            if body and "json" not in self.headers.get("content-type", "").lower():
                # A web page may send any other type to a local server without asking first.
                raise HTTPException(415, "send the header 'Content-Type: application/json'")
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        try:  # unlike the json module, this refuses lone surrogates and runaway nesting
            return pydantic_core.from_json((await self.body()).removeprefix(BOM_UTF8))
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None

    @staticmethod
    def _check_size(size: int) -> None:
        if size > limits.BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {limits.BODY_BYTES} bytes")


class BoundedRoute(APIRoute):
    """Reads a JSON body of limited size."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded
