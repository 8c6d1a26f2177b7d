"""Turns a prompt and its settings into generations that the scheduler can trust."""

import itertools
import logging
import random
from collections.abc import Collection
from typing import Any

from samewise.args import Context
from samewise.contracts.errors import ConfigError, RequestError
from samewise.contracts.messages import Generate, Sampling
from samewise.engine import grammar
from samewise.engine.detokenizer import Detokenizer
from samewise.engine.generation import Generation
from samewise.engine.params import SamplingParams, parse
from samewise.engine.tokenizer import Rendered, Tokenizer

logger = logging.getLogger(__name__)

_OPENAI_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_GREEDY_BELOW = 1e-3
_USUAL_CHARACTERS_PER_TOKEN = 8
_NO_TOKENIZER = (
    "text, stop strings and grammars need the tokenizer, which --skip-tokenizer-init left out; "
    "send token ids"
)


class Intake:
    """Safe to call from any thread. Tokenizing and checking a grammar can take long."""

    def __init__(self, context: Context, tokenizer: Tokenizer | None, room: int) -> None:
        self._tokenizer = tokenizer
        self.room = room  # tokens of prompt and output together
        self.vocab_size: int = context.model.config["vocab_size"]
        self.defaults = _sampling_defaults(context)
        self.eos_ids = _eos_ids(context, tokenizer)
        self._seeds = random.Random(context.args.random_seed)
        self._ids = itertools.count()

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(_NO_TOKENIZER)
        return self._tokenizer

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def encode(self, text: str, add_special_tokens: bool, truncating: bool = False) -> list[int]:
        # Tokenizing megabytes takes seconds, so refuse by length what no tokenizing could fit.
        if len(text) > self.room * _USUAL_CHARACTERS_PER_TOKEN:
            longest = self.room * self.tokenizer.longest_token
            if len(text) > longest and not truncating:
                raise RequestError(
                    f"the prompt has {len(text)} characters, but the context holds only "
                    f"{self.room} tokens",
                    "prompt",
                )
            text = text[-longest:]
        return self.tokenizer.encode(text, add_special_tokens)

    def prepare(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        *,
        top_logprobs: int | None = None,
        score_from: int | None = None,
        assembled_grammar: str | None = None,
        markup: str = "",
    ) -> list[Generation]:
        """One generation for each of the `n` choices.

        `top_logprobs` is None for no logprobs at all. Special tokens that occur in `markup`
        stay in the text, for a parser to read.
        """
        tokens = self._fit(prompt, params)
        settings = self._settings(params, assembled_grammar)
        stops = [s for s in ([params.stop] if isinstance(params.stop, str) else params.stop) if s]
        if self._tokenizer is None and (stops or settings["grammar"]):
            raise RequestError(_NO_TOKENIZER)
        hidden: frozenset[int] = frozenset()
        if self._tokenizer and params.skip_special_tokens:
            # A stop string that names a special token must get to see it too.
            special = self._tokenizer.special_ids
            shown = special.intersection(self._tokenizer.split_markup(markup + " ".join(stops)))
            hidden = special - shown if shown else special  # no copy for each prompt of a batch
        if score_from is not None:
            score_from = max(score_from, 1) if max(score_from, 1) < len(tokens) else None
        return [
            Generation(
                Generate(
                    id=next(self._ids),
                    prompt=tokens,
                    sampling=Sampling(**settings, choice=choice),
                    logprobs=top_logprobs is not None,
                    top_logprobs=min(top_logprobs or 0, self.vocab_size),
                    score_from=score_from,
                    cache_salt=params.cache_salt,
                ),
                Detokenizer(self.token_bytes, hidden, stops, params.no_stop_trim),
            )
            for choice in range(params.n)
        ]

    def check_ids(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise RequestError(f"{field}: token ids must be 0 to {self.vocab_size - 1}", field)

    def _fit(self, prompt: str | list[int], params: SamplingParams) -> list[int]:
        kept = params.truncate_prompt_tokens
        if isinstance(prompt, str):
            prompt = self.encode(prompt, not isinstance(prompt, Rendered), truncating=bool(kept))
        tokens = prompt[-kept:] if kept else prompt
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        wanted = params.max_new_tokens
        if wanted is None:
            wanted = max(params.min_new_tokens, 1)
        if params.min_new_tokens > wanted:
            raise RequestError(
                f"min_new_tokens is {params.min_new_tokens}, above the maximum of {wanted}",
                "min_new_tokens",
            )
        if len(tokens) + wanted > self.room:
            raise RequestError(
                f"the prompt has {len(tokens)} tokens and needs room for {wanted} more, but the "
                f"maximum context length is {self.room} tokens",
                "prompt",
            )
        self.check_ids(tokens, "prompt")
        return tokens

    def _settings(self, params: SamplingParams, assembled_grammar: str | None) -> dict[str, Any]:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        settings = self.defaults | _given(params)
        if settings["temperature"] < _GREEDY_BELOW or settings["top_p"] < 1e-9:
            settings |= {"temperature": 0.0, "top_p": 1.0}
        if not 0 < settings["top_k"] < self.vocab_size:
            settings["top_k"] = 0
        if assembled_grammar is None and params.constraint:
            assembled_grammar = grammar.assemble(params.constraint)
        seed, block = params.sampling_seed, params.speculative_num_draft_tokens
        eos_ids = frozenset() if params.ignore_eos else self.eos_ids
        return settings | {
            "max_new_tokens": params.max_new_tokens,
            "min_new_tokens": params.min_new_tokens,
            "seed": self._seeds.getrandbits(53) if seed is None else seed,  # exact in any JSON
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "logit_bias": params.logit_bias,
            "stop_token_ids": eos_ids.union(params.stop_token_ids),
            "grammar": assembled_grammar,
            "draft_tokens": None if block is None else max(block - 1, 0),  # less the anchor
        }


def _given(params: SamplingParams) -> dict[str, Any]:
    return {n: value for n in _OPENAI_DEFAULTS if (value := getattr(params, n)) is not None}


def _sampling_defaults(context: Context) -> dict[str, Any]:
    from_model = {}
    if context.args.sampling_defaults == "model":
        stated = {name: context.model.generation.get(name) for name in _OPENAI_DEFAULTS}
        try:
            from_model = _given(parse(SamplingParams, stated))
        except RequestError as error:
            raise ConfigError(
                f"generation_config.json: {error}. Fix it, or pass --sampling-defaults openai."
            ) from None
    defaults = _OPENAI_DEFAULTS | from_model
    described = (
        f"{name}={value}" + (" (generation_config.json)" if name in from_model else "")
        for name, value in defaults.items()
    )
    logger.info("sampling defaults: %s", ", ".join(described))
    return defaults


def _eos_ids(context: Context, tokenizer: Tokenizer | None) -> frozenset[int]:
    model = context.model
    stated = [config.get("eos_token_id") for config in (model.generation, model.config, model.raw)]
    stated.append(tokenizer and tokenizer.eos_token_id)
    ids = {id for entry in stated for id in (entry if isinstance(entry, list) else [entry])}
    return frozenset(id for id in ids if id is not None and 0 <= id < model.config["vocab_size"])
