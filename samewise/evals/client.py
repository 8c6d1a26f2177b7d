"""A small client for any OpenAI-compatible server, light enough not to be the bottleneck."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import aiohttp
import msgspec
from tqdm import tqdm

from samewise.contracts.errors import SamewiseError

Json = dict[str, Any]
Api = Literal["chat", "completions"]
T = TypeVar("T")
R = TypeVar("R")

_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_SILENCE_SECONDS = 3600  # a request may queue behind many others


class ServerError(SamewiseError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Stream:
    """When a streamed answer's pieces arrived, in seconds after it was asked for."""

    arrivals: list[float] = field(default_factory=list)
    usage: Json = field(default_factory=dict)


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self.root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    async def call(self, route: str, body: Json | None = None) -> Any:
        """GET, or POST if there is a body."""
        async with self._request(route, body) as response:
            return msgspec.json.decode(await response.read())

    async def model_name(self) -> str:
        match await self.call("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise ServerError(f"{self.root} lists no model. Pass --model")

    async def complete(self, api: Api, prompt: str, settings: Json) -> Json:
        return await self.call(_ROUTES[api], _body(api, prompt, settings))

    async def stream(self, api: Api, prompt: str, settings: Json) -> Stream:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        stream, start, finished = Stream(), time.perf_counter(), False
        async with self._request(_ROUTES[api], _body(api, prompt, streamed | settings)) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:])
                if chunk.get("error"):
                    raise ServerError(f"{self.root} broke off a stream: {chunk['error']}")
                stream.usage = chunk.get("usage") or stream.usage
                for choice in chunk.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    # An answer may have no text at all; its end is then its first token.
                    if text_of(choice) or (finished and not stream.arrivals):
                        stream.arrivals.append(time.perf_counter() - start)
        if not finished:
            raise ServerError(f"{self.root} ended a stream without a finish_reason")
        return stream

    @asynccontextmanager
    async def _request(
        self, route: str, body: Json | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.root + route
        try:
            async with self._session.request("POST" if body else "GET", url, json=body) as response:
                if not response.ok:
                    text = (await response.text(errors="replace")).strip()[:500]
                    raise ServerError(f"{url} answered {response.status}: {text}", response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"no answer from {url} ({error}). Is a server at --url?") from None
        except msgspec.DecodeError:
            raise ServerError(f"{url} did not answer in JSON. Check --url") from None


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # Without reuse, no request fails because the server has just closed an idle connection.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
    ) as session:
        yield Client(session, url)


async def map_concurrently(
    work: Callable[[T], Awaitable[R]], values: Sequence[T], concurrency: int, title: str
) -> list[R]:
    """The results in order, with a progress bar. The first error stops the rest."""
    results: dict[int, R] = {}
    waiting = enumerate(values)

    async def worker() -> None:
        for index, value in waiting:
            results[index] = await work(value)
            bar.update()

    with tqdm(total=len(values), desc=title, unit="request", leave=False, disable=None) as bar:
        workers = [asyncio.create_task(worker()) for _ in range(min(concurrency, len(values)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
    return [results[index] for index in range(len(values))]


def text_of(choice: Json) -> str:
    """What a choice or a piece of one says, its reasoning included."""
    message = choice.get("delta") or choice.get("message") or {}
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return choice.get("text") or reasoning + (message.get("content") or "")


def cached_tokens(usage: Json) -> int:
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _body(api: Api, prompt: str, settings: Json) -> Json:
    asked = (
        {"messages": [{"role": "user", "content": prompt}]} if api == "chat" else {"prompt": prompt}
    )
    return {name: value for name, value in (asked | settings).items() if value is not None}
