"""Ranks' shares add up to the model. Threads stand in for the ranks' processes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

import pytest
import torch

from samewise.args import ServerArgs, resolve
from samewise.executor.executor import Executor
from samewise.ops.base import OpsSettings
from samewise.ops.ranks import Ranks
from samewise.ops.reference import ReferenceOps
from tests.checkpoints import RECIPES, tiny_checkpoint, transformers_scores
from tests.harness import random_tokens
from tests.stepping import run, scoring, segment

TOKENS = [*random_tokens(30, seed=0), 130, 131, 260, 0, 5]  # with the ends of both ranks' shares


class Meeting:
    def __init__(self, size):
        self.barrier, self.offers = Barrier(size, timeout=60), [None] * size

    def exchange(self, rank, offer):
        self.offers[rank] = offer
        self.barrier.wait()
        offers = list(self.offers)
        self.barrier.wait()
        return offers


@dataclass(frozen=True)
class ThreadRanks(Ranks):
    meeting: Meeting | None = None

    def least(self, value):
        return min(self.meeting.exchange(self.rank, value))

    def _exchange(self, x):
        return [part.clone() for part in self.meeting.exchange(self.rank, x)]


class CountingOps(ReferenceOps):
    elements = 0

    def pack(self, weight, *rest):
        self.elements += weight.values.numel()
        return super().pack(weight, *rest)


def run_ranks(folder, size, **flags):
    """The logprobs of TOKENS, and the most matrix elements that a rank holds."""
    flags |= {"attention_backend": "reference", "dtype": "float32", "max_total_tokens": 64}
    context = resolve(ServerArgs(model_path=str(folder), tp_size=size, device="cpu", **flags))
    meeting = Meeting(size)

    def rank(index):
        ranks = ThreadRanks(index, size, meeting=meeting)
        ops = CountingOps(
            OpsSettings(torch.device("cpu"), torch.float32, torch.float32, ranks=ranks)
        )
        result = run(Executor(context, ops), segment(TOKENS, picks=scoring(TOKENS)))
        return result.logprobs, ops.elements

    with ThreadPoolExecutor(size) as pool:
        logprobs, elements = zip(*pool.map(rank, range(size)), strict=True)
    assert all(own == logprobs[0] for own in logprobs)
    return logprobs[0], max(elements)


FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 107}


@pytest.mark.parametrize(
    ("family", "size", "overrides"),
    [
        *((family, 2, {}) for family in RECIPES),
        # KV heads and Mamba groups on two ranks each, norms across them, and an uneven width.
        ("olmo2", 4, FOUR_HEADS),
        ("nemotron_h", 4, FOUR_HEADS),
    ],
)
def test_ranks_match_transformers(family, size, overrides):
    folder = tiny_checkpoint(family, **overrides)
    expected = transformers_scores(folder, TOKENS)
    assert run_ranks(folder, size)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_random_weights_follow_the_seed_and_not_the_ranks(family):
    folder = tiny_checkpoint(family)
    whole, all_elements = run_ranks(folder, 1, load_format="dummy")
    shared, elements = run_ranks(folder, 2, load_format="dummy")
    assert shared == pytest.approx(whole, abs=1e-4)
    assert elements <= 0.55 * all_elements
    reseeded, _ = run_ranks(folder, 1, load_format="dummy", random_seed=1)
    assert reseeded != pytest.approx(whole, abs=0.1)
