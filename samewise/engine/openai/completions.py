"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from samewise.contracts.messages import Logprob
from samewise.engine import limits
from samewise.engine.detokenizer import Detokenizer
from samewise.engine.frontend import Frontend
from samewise.engine.generation import Delta
from samewise.engine.openai.exchange import Exchange, Json
from samewise.engine.openai.protocol import CompletionRequest


class CompletionExchange(Exchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, frontend: Frontend, request: CompletionRequest) -> None:
        given: Any = request.prompt
        single = isinstance(given, str) or not given or isinstance(given[0], int)
        self._prompts: Sequence[Any] = [given] if single else given
        limits.check_sequences(len(self._prompts) * request.n)
        score_from = 1 if request.echo and request.logprobs is not None else None
        generations = [
            generation
            for prompt in self._prompts
            for generation in frontend.intake.prepare(
                prompt, request, top_logprobs=request.logprobs, score_from=score_from
            )
        ]
        super().__init__(frontend, request, generations)
        self._request = request
        self._echo_lengths = [0] * len(generations)

    def _write(self, index: int, delta: Delta, streamed: bool) -> Json | None:
        if not delta.text and self._is_silent(index, delta):
            return None
        text, tokens = delta.text, delta.tokens
        scores: Sequence[Logprob | None] = delta.logprobs
        offsets: list[int] = []
        if delta.first and self._request.echo:
            generation = self._generations[index]
            echo, offsets = self._echo(index)
            self._echo_lengths[index] = len(echo)
            prompt, scored = generation.command.prompt, generation.prompt_logprobs
            unscored = [None] * (len(prompt) - len(scored))  # the first, or all after an abort
            text, tokens, scores = echo + text, prompt + tokens, [*unscored, *scored, *scores]
        if self._request.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [self._token_name(token) for token in tokens],
            "token_logprobs": [score.value if score else None for score in scores],
            "top_logprobs": [
                self._top(t, s) if s else None for t, s in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets + [self._echo_lengths[index] + at for at in delta.offsets],
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, index: int) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        detokenizer = Detokenizer(self._intake.token_bytes)
        pieces, offsets = [], []
        for token in self._generations[index].command.prompt:
            offsets.append(detokenizer.length)
            pieces.append(detokenizer.push(token))
        text = self._prompts[index // self._request.n]
        if not isinstance(text, str) or self._request.truncate_prompt_tokens:
            return "".join(pieces) + detokenizer.flush(), offsets
        added = detokenizer.length - len(text)  # a BOS token or a space that the tokenizer added
        return text, [max(offset - added, 0) for offset in offsets]

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        """The likeliest tokens and, as OpenAI does, the chosen one."""
        top: dict[str, float] = {}
        for value, candidate in (*score.top, (score.value, token)):
            top.setdefault(self._token_name(candidate), value)
        return top
