"""Every row of `RECIPES`, against transformers and against itself."""

import pytest
import torch

from samewise.contracts.architectures import ARCHITECTURES
from tests.checkpoints import RECIPES, WINDOW, tiny_checkpoint, transformers_logprobs
from tests.harness import Rig, drafting, job, random_tokens

PROMPT = random_tokens(3 * WINDOW + 4, seed=0)
SMALL = {
    "threads": 1,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "skip_tokenizer_init": True,
}


def assert_matches_transformers(rig, folder, new_tokens=6):
    answer = rig.alone(job(PROMPT, score_from=1, max_new_tokens=new_tokens, top_logprobs=8))
    tokens = PROMPT + answer.tokens
    expected = transformers_logprobs(folder, tokens[:-1])
    found = answer.prompt_logprobs + answer.logprobs
    for row, token, logprob in zip(expected.tolist(), tokens[1:], found, strict=True):
        for value, scored in [(logprob.value, token), *logprob.top]:
            assert value == pytest.approx(row[scored], abs=1e-3)


def test_every_architecture_has_a_recipe():
    assert {architecture for architecture, _ in RECIPES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("family", RECIPES)
def test_logprobs_match_transformers(family):
    """On the default back end: cpu, or triton where there is a GPU."""
    folder = tiny_checkpoint(family)
    assert_matches_transformers(Rig(folder, **SMALL), folder)


@pytest.mark.parametrize("family", RECIPES)
def test_in_memory_tensor_names_on_the_reference_back_end(family):
    folder = tiny_checkpoint(family, published_names=False)
    assert_matches_transformers(Rig(folder, attention_backend="reference", **SMALL), folder)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is the default back end here")
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "deepseek_v3", "gemma4", "gpt_oss"])
def test_logprobs_on_interpreted_triton(monkeypatch, family):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    folder = tiny_checkpoint(family)
    assert_matches_transformers(Rig(folder, attention_backend="triton", **SMALL), folder, 2)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
        (
            "qwen3_moe",
            {"use_sliding_window": True, "sliding_window": WINDOW, "norm_topk_prob": True},
        ),
        ("mistral", {"sliding_window": None}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
        ("falcon_h1_normed", {"mamba_norm_before_gate": False, "mamba_conv_bias": False}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False}),
        ("deepseek_v2", {"topk_method": "greedy", "attention_bias": True, "mlp_bias": True}),
        (
            "deepseek_v3",
            {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ),
    ],
)
def test_config_options_match_transformers(family, overrides):
    folder = tiny_checkpoint(family, **overrides)
    assert_matches_transformers(Rig(folder, attention_backend="reference", **SMALL), folder)


@pytest.mark.parametrize("family", RECIPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_answer_depends_on_the_request_alone(family, dtype):
    folder, flags = tiny_checkpoint(family), SMALL | {"dtype": dtype}
    rig = Rig(folder, speculative_algorithm="NGRAM", **flags)
    # With two likely tokens, the output repeats itself: drafts are made, and only some are right.
    repetitive = {"temperature": 8.0, "seed": 3, "logit_bias": {7: 100.0, 8: 94.0}}
    first = job(PROMPT, max_new_tokens=40, **repetitive)
    alone = rig.alone(first)
    follow_up = job(PROMPT + alone.tokens + [9, 10], max_new_tokens=5)
    other = job(random_tokens(30, seed=1), max_new_tokens=9)
    follow_up_alone, other_alone = rig.alone(follow_up), rig.alone(other)

    assert rig.run(other, first) == [other_alone, alone]

    cached = rig.run(first, follow_up)
    assert cached == [alone, follow_up_alone]
    assert all(answer.finish.cached_tokens >= len(PROMPT) - 1 for answer in cached)

    [chunked] = rig.restart(chunked_prefill_size=7).run(first)
    assert chunked == alone
    assert max(len(s.tokens) for plan in rig.runner.plans for s in plan.segments) <= 7

    [drafted, _] = rig.restart().run(drafting(first, 3), other)
    assert drafted == alone
    accepted = sum(k * steps for k, steps in enumerate(drafted.finish.accepted_histogram))
    assert 0 < accepted < drafted.finish.proposed_drafts

    [after_drafts] = rig.run(follow_up)
    assert after_drafts == follow_up_alone
    assert after_drafts.finish.cached_tokens > len(PROMPT)

    crowded = Rig(folder, **flags | {"threads": 3, "page_size": 4, "max_total_tokens": 128})
    answers = crowded.run(first, longer := job(other.prompt, max_new_tokens=60))
    assert answers == [alone, rig.alone(longer)]
    assert any(answer.finish.preemptions for answer in answers)
