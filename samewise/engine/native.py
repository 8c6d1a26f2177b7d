"""Requests and results in SGLang's shape, for the Engine and for /generate."""

import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from pydantic import Field

from samewise.contracts.errors import EngineDeadError, RequestError, SamewiseError
from samewise.contracts.messages import Finish, Logprob
from samewise.engine import limits
from samewise.engine.frontend import Frontend
from samewise.engine.generation import Generation
from samewise.engine.params import (
    DraftTokens,
    Fields,
    Name,
    SamplingParams,
    TokenIds,
    TopLogprobs,
    parse,
)

Result = dict[str, Any]


class Options(Fields):
    """What applies to every prompt of a call."""

    IGNORED = frozenset({"model", "priority", "log_metrics", "no_logs", "return_text_in_logprobs"})
    # SGLang's gateway adds these to every request.
    NEUTRAL = dict.fromkeys(
        ("return_hidden_states", "background", "return_bytes", "return_entropy"), False
    )

    stream: bool = False
    return_logprob: bool = False
    top_logprobs_num: TopLogprobs = 0
    logprob_start_len: int = Field(default=-1, ge=-1)  # score the prompt from here on
    rid: Name = Field(default_factory=lambda: uuid.uuid4().hex)
    cache_salt: Name | None = None
    speculative_num_draft_tokens: DraftTokens | None = None


class _Prompt(Fields):
    prompt: str | None = None
    input_ids: TokenIds = Field(default_factory=list)


class Call:
    """One prompt or a list of them. In a list, a bad item becomes an error in its own place."""

    def __init__(
        self,
        frontend: Frontend,
        prompts: Any,
        params: Any,
        options: Options,
        batched: bool,
        read_prompt: Callable[[Any], str | list[int]],
    ) -> None:
        self._frontend = frontend
        self._options = options
        self._batched = batched
        prompts = list(prompts) if batched else [prompts]
        if not isinstance(params, list):
            common = parse(SamplingParams, params or {})
            _ = common.constraint  # checked once, and a fault in it is the whole call's
            params = [common] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(params)} sampling_params for {len(prompts)} prompts")
        shared = options.model_dump(
            include={"cache_salt", "speculative_num_draft_tokens"}, exclude_none=True
        )
        scored = options.return_logprob and options.logprob_start_len >= 0
        self._slots: list[_Slot | SamewiseError] = []
        for prompt, stated in zip(prompts, params, strict=True):
            choices = 1
            try:
                checked = parse(SamplingParams, stated or {}).model_copy(update=shared)
                choices = checked.n
                generations = frontend.intake.prepare(
                    read_prompt(prompt),
                    checked,
                    top_logprobs=options.top_logprobs_num if options.return_logprob else None,
                    score_from=options.logprob_start_len if scored else None,
                )
                self._slots += [_Slot(g, options, frontend.intake.token_bytes) for g in generations]
            except RequestError as error:
                if not batched:
                    raise
                self._slots += [error] * choices
            if frontend.capacity is not None:
                limits.check_sequences(len(self._slots))

    @classmethod
    def generate(
        cls, frontend: Frontend, prompt: Any, input_ids: Any, params: Any, options: Options
    ) -> "Call":
        if (prompt is None) == (input_ids is None):
            raise RequestError("give either a text prompt or input_ids")
        if input_ids is None:
            field, prompts, batched = "prompt", prompt, isinstance(prompt, list | tuple)
        else:
            field, prompts = "input_ids", input_ids
            batched = isinstance(input_ids, list | tuple) and any(
                isinstance(item, list | tuple) for item in input_ids
            )

        def read(item: Any) -> str | list[int]:
            checked = parse(_Prompt, {field: item})
            return checked.input_ids if checked.prompt is None else checked.prompt

        return cls(frontend, prompts, params, options, batched, read)

    def __len__(self) -> int:
        return len(self._slots)

    async def results(self, on_result: Callable[[], object] = lambda: None) -> Any:
        results: dict[int, Result] = {}
        async with aclosing(self._updates()) as updates:
            async for index, result in updates:
                results[index] = result
                on_result()
        ordered = [results[index] for index in range(len(self))]
        return ordered if self._batched or len(self) > 1 else ordered[0]

    async def chunks(self) -> AsyncGenerator[Result]:
        """Each holds all of one result so far, with its place in the list as `index`."""
        async with aclosing(self._updates()) as updates:
            async for index, result in updates:
                yield result | {"index": index}

    async def _updates(self) -> AsyncGenerator[tuple[int, Result]]:
        live = [(i, slot) for i, slot in enumerate(self._slots) if isinstance(slot, _Slot)]
        generations = [slot.generation for _, slot in live]
        for index, slot in enumerate(self._slots):
            if isinstance(slot, SamewiseError):
                yield index, _failure(slot)
        run = self._frontend.run(generations, self._options.rid, self._options.stream)
        async with aclosing(run):
            async for position in run:
                index, slot = live[position]
                if (error := slot.generation.error) is None:
                    yield index, slot.result()
                elif self._batched and not isinstance(error, EngineDeadError):
                    yield index, _failure(error)
                else:
                    raise error


class _Slot:
    """Gathers one generation's result."""

    def __init__(
        self, generation: Generation, options: Options, token_bytes: Callable[[int], bytes]
    ) -> None:
        self.generation = generation
        self._options = options
        self._token_bytes = token_bytes
        self._text = ""
        self._rows: dict[str, list[Any]] = {}

    def result(self) -> Result:
        generation, command = self.generation, self.generation.command
        delta = generation.read()
        self._text += delta.text
        if self._options.return_logprob:
            if delta.first and (start := self._options.logprob_start_len) >= 0:
                scores = [None] * (start == 0) + generation.prompt_logprobs
                self._add_rows("input", command.prompt[start:], scores)
            self._add_rows("output", delta.tokens, delta.logprobs)
        meta = {
            "id": self._options.rid,
            "prompt_tokens": len(command.prompt),
            "completion_tokens": len(generation.tokens),
            "sampling_seed": command.sampling.seed,
            "finish_reason": None,
            **{name: list(rows) for name, rows in self._rows.items()},
        }
        if generation.finish:
            meta |= _closing_info(generation, generation.finish)
        return {"text": self._text, "output_ids": list(generation.tokens), "meta_info": meta}

    def _add_rows(self, side: str, tokens: list[int], scores: list[Any]) -> None:
        def row(value: float | None, token: int) -> tuple[float | None, int, str]:
            return value, token, self._token_bytes(token).decode(errors="replace")

        pairs: list[tuple[int, Logprob | None]] = list(zip(tokens, scores, strict=False))
        rows = self._rows.setdefault(f"{side}_token_logprobs", [])
        rows += [row(score.value if score else None, token) for token, score in pairs]
        if self._options.top_logprobs_num:
            tops = self._rows.setdefault(f"{side}_top_logprobs", [])
            tops += [[row(*top) for top in score.top] if score else None for _, score in pairs]


def _closing_info(generation: Generation, finish: Finish) -> dict[str, Any]:
    length = len(generation.tokens)
    steps, histogram = finish.verify_steps, finish.accepted_histogram
    accepted = sum(drafts * count for drafts, count in enumerate(histogram))
    detail: dict[str, Result] = {
        "stop": {"matched": generation.matched},
        "length": {"length": length},
    }
    return {
        "finish_reason": {"type": finish.reason, **detail.get(finish.reason, {})},
        "cached_tokens": finish.cached_tokens,
        "num_preemptions": finish.preemptions,
        "spec_verify_ct": steps,
        "spec_accept_length": length / steps if steps else 1.0,
        "spec_accept_rate": accepted / max(finish.proposed_drafts, 1),
        "spec_num_correct_drafts": accepted,
        "spec_num_proposed_drafts": finish.proposed_drafts,
        "spec_correct_drafts_histogram": histogram,
    }


def _failure(error: SamewiseError) -> Result:
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), 0)
    reason = {"type": "abort", "message": str(error)}
    meta = {**counts, "finish_reason": reason}
    return {"text": "", "output_ids": [], "meta_info": meta, "error": str(error)}
