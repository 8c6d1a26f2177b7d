"""What completions and chat share: running the choices, and the response's envelope."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

from samewise.engine.frontend import Frontend
from samewise.engine.generation import Delta, Generation
from samewise.engine.openai.protocol import OpenAIRequest

Json = dict[str, Any]
_SILENT_TOKENS = 32  # while a long tool call is held back, empty chunks keep timeouts away


class Exchange(ABC):
    """One request and its response. Building one tokenizes, so do that off the event loop.

    A whole response is written by the same code as a stream's chunk, from one large delta.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, frontend: Frontend, request: OpenAIRequest, generations: list[Generation]
    ) -> None:
        self._frontend = frontend
        self._intake = frontend.intake
        self._generations = generations
        self._stream_options = request.stream_options
        self._with_ids = request.return_token_ids or not frontend.intake.has_tokenizer
        self._id = request.rid or f"{self.id_prefix}-{uuid.uuid4().hex}"

    async def results(self) -> Json:
        async with aclosing(self._frontend.run(self._generations, self._id, False)) as run:
            async for index in run:
                if error := self._generations[index].error:
                    raise error

        def write() -> list[Json | None]:
            return [self._choice(index, streamed=False) for index in range(len(self._generations))]

        # Logprobs of long prompts take long enough to make other streams stutter.
        choices = (
            await asyncio.to_thread(write) if self._generations[0].command.logprobs else write()
        )
        return self._envelope(self.whole_object) | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[Json]:
        envelope, options = self._envelope(self.chunk_object), self._stream_options
        async with aclosing(self._frontend.run(self._generations, self._id, True)) as run:
            async for index in run:
                if error := self._generations[index].error:
                    raise error
                if choice := self._choice(index, streamed=True):
                    chunk = {**envelope, "choices": [choice]}
                    if options.continuous_usage_stats:
                        chunk["usage"] = self._usage()
                    yield chunk
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _write(self, index: int, delta: Delta, streamed: bool) -> Json | None:
        """The fields of a choice that are this route's own. None if there is nothing to say."""

    def _choice(self, index: int, streamed: bool) -> Json | None:
        generation = self._generations[index]
        delta = generation.read()
        choice = self._write(index, delta, streamed)
        if choice is None:
            return None
        choice["index"] = index
        if self._with_ids:
            choice["token_ids"] = delta.tokens
        if generation.finish:
            choice["sampling_seed"] = generation.command.sampling.seed
        choice.setdefault("finish_reason", generation.finish and generation.finish.reason)
        return choice

    def _is_silent(self, index: int, delta: Delta) -> bool:
        """Whether a delta that adds no text can go unsent."""
        generation = self._generations[index]
        due = len(generation.tokens) % _SILENT_TOKENS < len(delta.tokens)
        return not (delta.first or generation.finish or delta.logprobs or self._with_ids or due)

    def _token_name(self, token: int) -> str:
        raw = self._intake.token_bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:  # OpenAI's spelling, which keeps different tokens apart
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _envelope(self, kind: str) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": int(time.time()),
            "model": self._frontend.context.args.served_model_name,
            "system_fingerprint": self._frontend.fingerprint,
        }

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = [g for g in self._generations if g.command.sampling.choice == 0]
        prompt = sum(len(g.command.prompt) for g in firsts)
        cached = sum(g.finish.cached_tokens for g in firsts if g.finish)
        completion = sum(len(g.tokens) for g in self._generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
