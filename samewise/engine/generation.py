"""One sequence, from its command to its last token."""

from typing import NamedTuple

from samewise.contracts.errors import RequestError, SamewiseError
from samewise.contracts.messages import Finish, Generate, Logprob, Progress
from samewise.engine.detokenizer import Detokenizer


class Delta(NamedTuple):
    """What a generation has added since it was last read."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    offsets: list[int]
    first: bool


class Generation:
    def __init__(self, command: Generate, detokenizer: Detokenizer) -> None:
        self.command = command
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.finish: Finish | None = None
        self.matched: str | int | None = None  # the stop string or token
        self.error: SamewiseError | None = None
        self._detokenizer = detokenizer
        self._pieces: list[str] = []
        self._offsets: list[int] = []  # where each token starts in the text
        self._read: int | None = None

    def advance(self, progress: Progress) -> bool:
        """Take in a step. True if it completed a stop string, so the scheduler should stop."""
        if progress.prompt_logprobs is not None:
            self.prompt_logprobs = progress.prompt_logprobs
        stopped = self.matched is None and self._append(progress)
        if progress.finish:
            self._end(progress.finish)
        return stopped and not progress.finish

    def fail(self, error: SamewiseError) -> None:
        self.finish = Finish(reason="failed", message=str(error))
        self.error = error

    def read(self) -> Delta:
        first, start = self._read is None, self._read or 0
        text = "".join(self._pieces)
        self._pieces.clear()
        self._read = len(self.tokens)
        return Delta(text, self.tokens[start:], self.logprobs[start:], self._offsets[start:], first)

    def _append(self, progress: Progress) -> bool:
        """One token at a time, so that the result does not depend on how many a step gave."""
        sampling, detokenizer = self.command.sampling, self._detokenizer
        for index, token in enumerate(progress.tokens):
            self.tokens.append(token)
            if progress.logprobs:
                self.logprobs.append(progress.logprobs[index])
                self._offsets.append(detokenizer.length)
            if token in sampling.stop_token_ids:
                self.matched = token
                if detokenizer.keep_stop:
                    self._pieces.append(detokenizer.push(token, may_stop=False))
                break
            may_stop = len(self.tokens) >= sampling.min_new_tokens
            self._pieces.append(detokenizer.push(token, may_stop))
            if detokenizer.matched:
                self.matched = detokenizer.matched
                return True
        return False

    def _end(self, finish: Finish) -> None:
        self._pieces.append(self._detokenizer.flush())
        self.finish = finish
        if self.matched is not None:
            finish.reason = "stop"  # whatever became of the tokens after it
        elif finish.reason == "refused":
            self.error = RequestError(finish.message)
        elif finish.reason == "failed":
            self.error = SamewiseError(finish.message)
