"""The Engine: a model in your own program."""

import asyncio
import weakref
from typing import Any, Self

from tqdm.auto import tqdm

from samewise.args import ServerArgs
from samewise.engine import info
from samewise.engine.background import BackgroundLoop
from samewise.engine.conversation import Conversation
from samewise.engine.frontend import Frontend
from samewise.engine.native import Call, Options
from samewise.engine.params import parse

_Params = dict[str, Any] | list[dict[str, Any]] | None
_QUIET_SECONDS = 2  # a batch that ends sooner shows no progress bar


class Engine:
    """Takes the flags of `samewise serve` as keywords. Any thread or event loop may call it."""

    def __init__(self, args: ServerArgs | str | None = None, /, **flags: Any) -> None:
        """The one positional argument is the model's path, or all the flags as a ServerArgs."""
        if not isinstance(args, ServerArgs):
            args = ServerArgs.from_keywords(**flags, **({"model": args} if args else {}))
        elif flags:
            raise TypeError("give either a ServerArgs or keywords")
        self._frontend = Frontend(args)
        self._loop = BackgroundLoop()
        self._stop = weakref.finalize(self, self._loop.stop, self._frontend.close)
        try:
            self._loop.wait(self._frontend.start())
        except BaseException:
            self.shutdown()
            raise

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: _Params = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """A result for one prompt, a list of results for a list, or an iterator if streamed.

        Options: stream, return_logprob, top_logprobs_num, logprob_start_len, rid, cache_salt and
        speculative_num_draft_tokens. One bad prompt raises RequestError; in a list it gives a
        result that has an "error".
        """
        checked = parse(Options, options)
        call = Call.generate(self._frontend, prompt, input_ids, sampling_params, checked)
        return self._answer(call, checked)

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: _Params = None,
        input_ids: list[int] | list[list[int]] | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`. If streamed, awaiting it gives an async iterator."""
        checked = parse(Options, options)
        call = await asyncio.to_thread(
            Call.generate, self._frontend, prompt, input_ids, sampling_params, checked
        )
        if checked.stream:
            return self._loop.iterate_async(call.chunks(), self)
        return await asyncio.wrap_future(self._loop.submit(call.results()))

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        sampling_params: _Params = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`, for one conversation or a list of them."""

        def render(turns: Any) -> str:
            stated = {"messages": turns, "chat_template_kwargs": chat_template_kwargs}
            return parse(Conversation, stated).render(self._frontend.intake.tokenizer)

        checked = parse(Options, options)
        batched = any(isinstance(item, list) for item in messages)
        call = Call(self._frontend, messages, sampling_params, checked, batched, render)
        return self._answer(call, checked)

    def flush_cache(self) -> None:
        """Forget every cached prefix that no running request uses."""
        self._loop.wait(self._frontend.flush_cache())

    def get_server_info(self) -> dict[str, Any]:
        return self._loop.wait(info.server_info(self._frontend))

    def get_model_info(self) -> dict[str, Any]:
        return info.model_info(self._frontend)

    def shutdown(self) -> None:
        """End the scheduler process, which frees the weights and the cache."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _answer(self, call: Call, options: Options) -> Any:
        if options.stream:
            return self._loop.iterate(call.chunks(), self)
        if len(call) <= 1:
            return self._loop.wait(call.results())
        with tqdm(total=len(call), unit="request", delay=_QUIET_SECONDS, mininterval=0.5) as bar:
            return self._loop.wait(call.results(bar.update))
