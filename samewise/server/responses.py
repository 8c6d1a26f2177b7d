"""Sending answers, streams and errors."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from samewise.contracts.errors import SamewiseError
from samewise.engine.openai import describe_error, error_body

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Work(Protocol):
    async def results(self) -> Any: ...
    def chunks(self) -> AsyncGenerator[Any]: ...


def json_response(body: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(_encode(body), status, headers, media_type="application/json")


def error_response(status: int, message: str) -> Response:
    return json_response(error_body(status, message), status)


class Generated(Response):
    """Generates while it is being sent, and stops as soon as the client leaves."""

    def __init__(self, prepare: Callable[[], Work], stream: bool) -> None:
        super().__init__()
        self._prepare = prepare
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message left is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = await asyncio.to_thread(self._prepare)
        if not self._stream:
            return await json_response(await work.results())(scope, receive, send)

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async with aclosing(work.chunks()) as chunks:
            # Until the first chunk, an error can still have a status of its own.
            first = await anext(chunks, None)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                if first:
                    await write(_event(first))
                async for chunk in chunks:
                    await write(_event(chunk))
            except SamewiseError as error:
                await write(_event(describe_error(error)[1]))
        await write(b"data: [DONE]\n\n", more=False)


def _event(body: Any) -> bytes:
    return b"data: " + _encode(body) + b"\n\n"
