import random
import struct

import pytest
import torch

from samewise.contracts.plan import Commit, Pick, Sampler, StepPlan
from samewise.executor import head
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint, transformers_logprobs
from tests.stepping import GREEDY, executor_for, run, scoring, segment

TOKENS = random.Random(0).choices(range(5, VOCAB_SIZE), k=300)


@pytest.fixture(scope="module", params=["reference", "cpu"])
def hybrid(request):
    return executor_for(tiny_checkpoint("qwen3_5"), attention_backend=request.param)


@pytest.fixture(scope="module")
def expected():
    return transformers_logprobs(tiny_checkpoint("qwen3_5"), TOKENS)


def assert_picks_after(result, expected, position, pick=0):
    assert result.tokens[pick] == expected[position].argmax()
    assert result.logprobs[pick] == pytest.approx(float(expected[position].max()), abs=1e-3)


def test_scores_more_rows_than_one_run_of_the_head(hybrid, expected):
    assert len(TOKENS) > head.MAX_ROWS + 1
    result = run(hybrid, segment(TOKENS, picks=scoring(TOKENS)))
    wanted = expected[torch.arange(len(TOKENS) - 1), TOKENS[1:]]
    assert result.tokens == TOKENS[1:]
    torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=1e-3, rtol=0)


def test_each_pick_has_its_own_settings(hybrid, expected):
    best, second, third = expected[9].topk(3).indices.tolist()
    only_third = (1 << third).to_bytes(third // 8 + 1, "little")  # shorter than the vocabulary
    picks = [
        Pick(9, GREEDY, adjustments=struct.pack("iff", best, 1.0, -torch.inf)),
        Pick(9, Sampler(top_logprobs=2)),
        Pick(9, GREEDY, allowed=only_third),
    ]
    result = run(hybrid, segment(TOKENS[:10], picks=picks))
    assert result.tokens == [second, best, third]
    assert {row: [t for _, t in top] for row, top in result.top_logprobs.items()} == {
        1: [best, second]
    }


def test_a_token_is_carried_before_it_is_collected(hybrid):
    first = [
        segment(TOKENS[:7], state_saves=[(6, 1)]),
        segment(TOKENS[7:20], first_page=9, state_saves=[(12, 2)]),
    ]
    _, token = run(hybrid, *first).tokens
    known = run(hybrid, segment([token], 13, 9, state_source=2))

    hybrid.launch(StepPlan(first))
    hybrid.launch(StepPlan([segment([0], 13, 9, state_source=2, carried_from=1)]))
    assert hybrid.collect().tokens[1] == token != 0
    assert hybrid.collect() == known


def test_a_commit_keeps_only_the_accepted_rows(hybrid, expected):
    run(hybrid, segment(TOKENS[:20], state_saves=[(19, 1)]))
    block = segment([*TOKENS[20:23], 7, 7], 20, state_source=1, state_saves=[(0, 1)])
    run(hybrid, segment(TOKENS[:3], first_page=9), block, commit_follows=True)
    hybrid.commit([Commit(1, first_row=1, state_source=1, state_saves=[(1, 2), (2, 1)])])

    assert_picks_after(run(hybrid, segment(TOKENS[23:24], 23, state_source=1)), expected, 23)
    assert_picks_after(run(hybrid, segment(TOKENS[22:25], 22, state_source=2)), expected, 24)


def test_copies_come_before_the_step(hybrid, expected):
    run(hybrid, segment(TOKENS[:20], state_saves=[(19, 1)]))
    moved = segment(TOKENS[20:22], 20, first_page=30, state_source=1)
    result = run(hybrid, moved, page_copies=[(1, 30), (2, 31)])
    assert_picks_after(result, expected, 21)
