"""A tiny model through the scheduler, the executor and the Triton back end."""

import pytest

from tests.checkpoints import tiny_checkpoint, transformers_logprobs
from tests.harness import Rig, job, random_tokens

FLAGS = {"attention_backend": "triton", "max_running_requests": 4, "skip_tokenizer_init": True}


def test_overlap_and_padding_change_no_bit():
    folder, prompt = tiny_checkpoint("qwen3"), random_tokens(4, seed=0)
    request = job(prompt, max_new_tokens=3, temperature=1.0, top_p=0.9, seed=5)
    plain = Rig(folder, disable_overlap_schedule=True, disable_cuda_graph=True, **FLAGS)
    alone = plain.alone(request)
    expected = transformers_logprobs(folder, prompt + alone.tokens)[len(prompt) - 1 :]
    for row, token, logprob in zip(expected, alone.tokens, alone.logprobs, strict=False):
        assert logprob.value == pytest.approx(float(row[token]), abs=1e-3)

    overlapped = Rig(folder, disable_overlap_schedule=False, **FLAGS)
    others = [job([token], max_new_tokens=2) for token in (7, 8)]
    assert overlapped.run(*others, request)[-1] == alone
    plans = overlapped.runner.plans
    assert any(segment.carried_from >= 0 for plan in plans for segment in plan.segments)
    assert {6, 3} <= {sum(len(s.tokens) for s in plan.segments) for plan in plans}  # in 8 and 4
