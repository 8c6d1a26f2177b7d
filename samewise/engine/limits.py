"""Limits on one request. docs/api.md lists them."""

from collections.abc import Sequence

from samewise.contracts.errors import RequestError
from samewise.contracts.messages import Generate

BODY_BYTES = 16 * 2**20
FIELDS = 256  # of one object in a request
CHOICES = 128  # n
SEQUENCES = 2048  # prompts times n, in one HTTP request
STOPS = 64
STOP_LENGTH = 1024
STOP_TOKEN_IDS = 256
LOGIT_BIASES = 4096
DRAFT_TOKENS = 64
MESSAGES = 16384
TOOLS = 512
GRAMMAR_LENGTH = 2**20  # characters of a schema, regex or grammar
SCHEMA_DEPTH = 64  # levels of JSON
NAME_LENGTH = 1024  # cache salts and request ids
# Over all sequences of one HTTP request:
TOTAL_PROMPT_TOKENS = 2**25
TOTAL_GRAMMAR_LENGTH = 2**26
TOTAL_LOGPROBS = 2**24


def check_sequences(count: int) -> None:
    if count > SEQUENCES:
        raise RequestError(f"prompts times n must be at most {SEQUENCES}", "prompt")


def check_totals(commands: Sequence[Generate], room: int) -> None:
    """Refuses a small request that would multiply into gigabytes."""
    if sum(len(command.prompt) for command in commands) > TOTAL_PROMPT_TOKENS:
        raise RequestError(f"prompt tokens times n must be at most {TOTAL_PROMPT_TOKENS}", "prompt")
    if sum(len(command.sampling.grammar or "") for command in commands) > TOTAL_GRAMMAR_LENGTH:
        raise RequestError(f"grammar length times sequences must be at most {TOTAL_GRAMMAR_LENGTH}")
    logprobs = 0
    for command in commands:
        tokens = command.sampling.max_new_tokens
        if tokens is None:  # a model that may end its answer does so long before the limit
            tokens = 0 if command.sampling.stop_token_ids else room
        if command.score_from:
            tokens += len(command.prompt) - command.score_from
        logprobs += command.logprobs * tokens * (1 + command.top_logprobs)
    if logprobs > TOTAL_LOGPROBS:
        raise RequestError(f"this asks for {logprobs} logprobs; the limit is {TOTAL_LOGPROBS}")
