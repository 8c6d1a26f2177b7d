"""Structured output: llguidance says which tokens may come next."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from samewise.args import Context
from samewise.contracts.errors import RequestError


class GrammarCompiler:
    """Compiles on threads of its own; llguidance releases the GIL while it compiles."""

    def __init__(self, context: Context) -> None:
        self._file = Path(context.args.tokenizer_path) / "tokenizer.json"
        model = context.model
        self._end_tokens = model.generation.get("eos_token_id", model.config.get("eos_token_id"))
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._compiled = lru_cache(maxsize=32)(self._compile)
        if not context.args.skip_tokenizer_init:
            with suppress(RequestError):  # each request with a grammar will hear of it
                _ = self._tokenizer  # building it holds the GIL, which would stall every stream

    def submit(self, grammar: str) -> Future[LLMatcher]:
        """The future raises RequestError if the grammar is no good."""
        return self._threads.submit(lambda: self._compiled(grammar).deep_copy())

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            text = self._file.read_text(encoding="utf-8")
            return LLTokenizer(text, eos_token=self._end_tokens)
        except (OSError, ValueError) as error:
            message = f"Structured output needs a usable {self._file.name}: {error}"
            raise RequestError(message) from error

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows further errors
        if matcher.is_error():
            raise RequestError(f"The grammar is invalid: {describe_error(matcher)}")
        return matcher


def describe_error(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("<backtrace>")[0].strip()


def list_masks(matcher: LLMatcher, draft: list[int], stops: frozenset[int]) -> list[bytes]:
    """The allowed tokens now, and after each leading proposal that the grammar can go on from."""
    masks = [_mask(matcher, stops)]
    # A copy, since not every grammar can roll back, and a draft's error must not be the request's.
    ahead = matcher.deep_copy() if draft else matcher
    for token in draft:
        if token // 8 >= len(masks[-1]) or not masks[-1][token // 8] >> token % 8 & 1:
            break
        ahead.consume_token(token)
        mask = _mask(ahead, stops)
        if ahead.is_stopped():
            break
        masks.append(mask)
    return masks


def _mask(matcher: LLMatcher, stops: frozenset[int]) -> bytes:
    """Wherever the grammar may end, so may the request, by any of its own stop tokens."""
    mask = matcher.compute_bitmask()
    if not matcher.is_accepting():
        return mask
    widened = bytearray(mask).ljust(max(stops, default=0) // 8 + 1, b"\0")
    for token in stops:
        widened[token // 8] |= 1 << token % 8
    return bytes(widened)
