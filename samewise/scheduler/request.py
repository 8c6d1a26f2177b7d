"""One request: what it asks of a step's logits, and what it makes of the answer."""

from hashlib import blake2b
from math import isnan
from typing import Literal

from llguidance import LLMatcher

from samewise.cache import Sequence
from samewise.contracts.messages import Finish, Generate, Logprob, Progress, Sampling
from samewise.contracts.plan import Pick, Sampler, StepResult
from samewise.scheduler.adjustments import Adjustments, has_penalties
from samewise.scheduler.grammar import describe_error, list_masks

NO_TOKEN = "The model's logits were not finite, or the settings left no token to choose."

Reason = Literal["stop", "length", "abort", "refused", "failed"]


class Request(Sequence):
    def __init__(self, command: Generate, max_length: int) -> None:
        super().__init__(list(command.prompt), command.cache_salt)
        self.id, self.sampling = command.id, command.sampling
        self.prompt_length, self.max_length = len(self.tokens), max_length
        self.pending = 0  # tokens that launched steps are still choosing
        self.last_pick = -1  # the index of the latest of them among its step's picks
        # It waits while `leader` computes the `shared` tokens that they both start with.
        self.leader: Request | None = None
        self.shared = 0
        self.matcher: LLMatcher | None = None
        self._masks: list[bytes] = []  # from trimming the draft of the step being planned
        self.finish: Finish | None = None
        # Whether the next step can only be planned once the last token has reached the host.
        self.needs_token = has_penalties(self.sampling) or self.sampling.grammar is not None

        self.cached_tokens = self.preemptions = self.steps = self.proposed = 0
        self.accepted_histogram = [0]  # [k]: drafts of which k proposals were accepted

        self._logprobs = command.logprobs
        self._scores: list[Logprob] | None = None if command.score_from is None else []
        # The rows of the prompt whose logits are still to be asked for.
        self.unscored = range(
            (command.score_from or self.prompt_length) - 1, self.prompt_length - 1
        )
        self._sampler = _make_sampler(self.sampling, command.top_logprobs)
        self._adjusted = bool(
            has_penalties(self.sampling) or self.sampling.logit_bias or self.sampling.min_new_tokens
        )
        self._adjustments: Adjustments | None = None  # made when needed: the queue may be long

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def failed(self) -> bool:
        return self.finish is not None and self.finish.reason == "failed"

    @property
    def resume_limit(self) -> int:
        """The cache has no logits, so a hit must end before the first row that needs them."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def scoring_picks(self, start: int, end: int) -> list[Pick]:
        """Picks for the rows from `start` to `end` that score a token of the prompt."""
        rows = range(self.unscored.start, min(end, self.unscored.stop))
        self.unscored = self.unscored[len(rows) :]
        return [Pick(row - start, self._sampler, self.tokens[row + 1]) for row in rows]

    def trim_draft(self, draft: list[int]) -> list[int]:
        """Nothing that follows the end of the generation is worth a row."""
        stops = self.sampling.stop_token_ids
        draft = draft[: next((i for i, token in enumerate(draft) if token in stops), len(draft))]
        if self.matcher:
            self._masks = list_masks(self.matcher, draft, stops)
            return draft[: len(self._masks) - 1]
        return draft

    def sampling_picks(self, row: int, draft: list[int]) -> list[Pick]:
        """Picks for the last known token's row, and for each proposal as if it were accepted."""
        picks = [Pick(row, self._sampler)]
        if draft:
            picks += [Pick(row + 1 + index, self._sampler) for index in range(len(draft))]
        if self._adjusted:
            self._adjust(picks, draft)
        if self.matcher:
            masks = self._masks or list_masks(self.matcher, draft, self.sampling.stop_token_ids)
            self._masks = []
            for pick, mask in zip(picks, masks, strict=False):
                pick.allowed = mask
        return picks

    def accept_scores(self, result: StepResult, picks: range) -> None:
        assert self._scores is not None
        self._scores += _logprobs(result, picks)
        if any(isnan(result.logprobs[pick]) for pick in picks):
            self.end("failed", NO_TOKEN)

    def accept_tokens(self, result: StepResult, first: int, draft: list[int]) -> Progress:
        """Take the picks from `first` on, for as long as the draft foresaw them."""
        self.pending -= 1
        self.steps += 1
        length = len(self.tokens)
        if length == self.max_length and self.finish is None:
            self.end("length")  # it asked for no tokens
        pick = first
        while self.finish is None:
            if isnan(result.logprobs[pick]):
                self.end("failed", NO_TOKEN)
                break
            self._append(token := result.tokens[pick])
            pick += 1
            if pick - first > len(draft) or token != draft[pick - first - 1]:
                break
        progress = Progress(self.id, self.tokens[length:])
        if self._logprobs:
            progress.logprobs = _logprobs(result, range(first, pick))
        if self._scores is not None:
            progress.prompt_logprobs, self._scores = self._scores, None
        return progress

    def count_draft(self, proposed: int, accepted: int) -> None:
        self.proposed += proposed
        self.accepted_histogram += [0] * (accepted + 1 - len(self.accepted_histogram))
        self.accepted_histogram[accepted] += 1

    def end(self, reason: Reason, message: str = "") -> None:
        self.finish = Finish(reason=reason, message=message)

    def report(self) -> Finish:
        finish = self.finish
        assert finish is not None
        finish.cached_tokens, finish.preemptions = self.cached_tokens, self.preemptions
        if self.proposed:
            finish.verify_steps, finish.proposed_drafts = self.steps - 1, self.proposed
            some = self.accepted_histogram[1:]  # a step with no draft counts as accepting none
            finish.accepted_histogram = [finish.verify_steps - sum(some), *some]
        return finish

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if self._adjustments:
            self._adjustments.count(token)
        if token in self.sampling.stop_token_ids and not (self.matcher and self.matcher.is_error()):
            self.end("stop")
        elif self.matcher and not self.matcher.consume_token(token):
            self.end("failed", f"The grammar cannot go on: {describe_error(self.matcher)}")
        elif self.matcher and self.matcher.is_stopped():
            self.end("stop")
        elif len(self.tokens) == self.max_length:
            self.end("length")

    def _adjust(self, picks: list[Pick], draft: list[int]) -> None:
        if self._adjustments is None:
            self._adjustments = Adjustments(self.sampling, self.tokens)
        adjustments, generated = self._adjustments, self.generated + self.pending
        picks[0].adjustments = adjustments.records(generated)
        for index, token in enumerate(draft, 1):
            adjustments.count(token)
            picks[index].adjustments = adjustments.records(generated + index)
        for token in draft:
            adjustments.count(token, -1)


def _make_sampler(sampling: Sampling, top_logprobs: int) -> Sampler:
    if sampling.temperature == 0:
        return Sampler(top_logprobs=top_logprobs)
    digest = blake2b(f"{sampling.seed} {sampling.choice}".encode(), digest_size=8).digest()
    noise_key = int.from_bytes(digest, "little") >> 1
    return Sampler(
        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, noise_key,
        top_logprobs,
    )  # fmt: skip


def _logprobs(result: StepResult, picks: range) -> list[Logprob]:
    return [Logprob(result.logprobs[pick], result.top_logprobs.get(pick, [])) for pick in picks]
