"""Bias, penalties and bans, kept as the records that a `Pick` carries."""

import math
import struct

from samewise.contracts.messages import Sampling

RECORD = struct.Struct("=iff")


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    )


class Adjustments:
    """The repetition penalty counts the prompt too; the other two only generated tokens."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._counting = has_penalties(sampling)
        self._in_prompt = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: dict[int, int] = {}
        self._banned: frozenset[int] = frozenset()
        self._offsets: dict[int, int] = {}
        self._records = bytearray()
        for token in (*sampling.logit_bias, *self._in_prompt):
            self._write(token)

    def count(self, token: int, times: int = 1) -> None:
        """Note a generated token, or with `times` -1 take a drafted one back."""
        if self._counting:
            self._counts[token] = self._counts.get(token, 0) + times
            self._write(token)

    def records(self, generated: int) -> bytes:
        """For the token that follows `generated` others."""
        stops = self._sampling.stop_token_ids
        too_soon = generated < self._sampling.min_new_tokens
        if too_soon != bool(self._banned):
            self._banned = stops if too_soon else frozenset()
            for token in stops:
                self._write(token)
        return bytes(self._records)

    def _write(self, token: int) -> None:
        # Always from the count, never from the old record: drafts must leave no rounding behind.
        sampling, count = self._sampling, self._counts.get(token, 0)
        penalty = sampling.repetition_penalty if count or token in self._in_prompt else 1.0
        shift = sampling.logit_bias.get(token, 0.0)
        if count:
            shift -= sampling.frequency_penalty * count + sampling.presence_penalty
        offset = self._offsets.setdefault(token, len(self._records))
        record = RECORD.pack(token, penalty, -math.inf if token in self._banned else shift)
        self._records[offset : offset + RECORD.size] = record
