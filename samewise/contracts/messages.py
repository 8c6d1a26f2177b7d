"""What the front and the scheduler process say to each other."""

from typing import Literal

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True):
    """One choice's settings. The front has validated them and filled in every default."""

    max_new_tokens: int | None = None  # None: the room left in the context and the pool
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # with the end-of-sequence ids, unless ignored
    grammar: str | None = None  # in llguidance's form
    draft_tokens: int | None = None  # proposals a step; None adapts


class Generate(Struct, tag=True, kw_only=True):
    id: int
    prompt: list[int]
    sampling: Sampling
    logprobs: bool = False
    top_logprobs: int = 0
    score_from: int | None = None  # also give the logprobs of prompt[score_from:]; at least 1
    cache_salt: str | None = None


class Abort(Struct, tag=True):
    """End a request early, keeping what it computed in the cache. It answers with a Finish."""

    id: int


class FlushCache(Struct, tag=True):
    id: int


class GetStats(Struct, tag=True):
    id: int


class Shutdown(Struct, tag=True):
    pass


Command = Generate | Abort | FlushCache | GetStats | Shutdown


class Logprob(Struct, array_like=True, gc=False):
    value: float
    top: list[tuple[float, int]] = []


class Finish(Struct, kw_only=True):
    # "refused" is the request's fault and "failed" the model's; `message` says why.
    reason: Literal["stop", "length", "abort", "refused", "failed"]
    message: str = ""
    cached_tokens: int = 0
    preemptions: int = 0
    verify_steps: int = 0  # steps after the prompt's, if any of them carried a draft
    proposed_drafts: int = 0
    accepted_histogram: list[int] = []  # [k]: steps in which k proposals were accepted


class Progress(Struct, array_like=True, gc=False):
    """What one step added to one request. A stop token is the last of `tokens`."""

    id: int
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # whole, in the request's first Progress
    finish: Finish | None = None


class Stats(Struct, kw_only=True):
    running: int = 0
    waiting: int = 0
    # Per pool ("pages", "window_pages", "state_slots"): total = free + evictable + in use.
    total: dict[str, int] = {}
    free: dict[str, int] = {}
    evictable: dict[str, int] = {}
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    verify_steps: int = 0
    verified_tokens: int = 0  # tokens that those steps emitted


class Ready(Struct, tag=True):
    max_total_tokens: int  # the most that one request's prompt and output can hold


class Failed(Struct, tag=True):
    """The scheduler could not start, or cannot go on."""

    message: str


class StepOutput(Struct, tag=True):
    progress: list[Progress]


class Reply(Struct, tag=True):
    """Answers FlushCache and GetStats."""

    id: int
    stats: Stats


Event = Ready | Failed | StepOutput | Reply
