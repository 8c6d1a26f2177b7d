"""Structured output: llguidance says which tokens may come next."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from samewise.args import Context
from samewise.contracts.errors import RequestError


class GrammarCompiler:
    """Compiles on threads of its own; llguidance releases the GIL while it works."""

    def __init__(self, context: Context) -> None:
        self._file = Path(context.args.tokenizer_path) / "tokenizer.json"
        model = context.model
        self._vocab_size = model.config["vocab_size"]
        self._end_tokens = model.generation.get("eos_token_id", model.config.get("eos_token_id"))
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def submit(self, grammar: str) -> Future[LLMatcher]:
        """The future raises RequestError if the grammar is no good."""
        return self._threads.submit(lambda: self._compiled(grammar).deep_copy())

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            text = self._file.read_text(encoding="utf-8")
            return LLTokenizer(text, self._vocab_size, self._end_tokens)
        except (OSError, ValueError) as error:
            message = f"Structured output needs a usable {self._file.name}: {error}"
            raise RequestError(message) from error

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows further errors
        if matcher.is_error():
            raise RequestError(f"The grammar is invalid: {matcher.get_error()}")
        return matcher


def trim_draft(matcher: LLMatcher, draft: list[int]) -> list[int]:
    """The leading proposals that the grammar allows and can go on from."""
    taken = 0
    for token in draft[: matcher.validate_tokens(draft)]:
        matcher.consume_token(token)
        taken += 1
        if matcher.is_stopped():
            matcher.rollback(taken)
            return draft[: taken - 1]
    matcher.rollback(taken)
    return draft[:taken]


def list_masks(matcher: LLMatcher, draft: list[int]) -> list[bytes]:
    """The allowed tokens now, and after each token of a trimmed draft."""
    masks = [matcher.compute_bitmask()]
    for token in draft:
        matcher.consume_token(token)
        masks.append(matcher.compute_bitmask())
    matcher.rollback(len(draft))
    return masks
