"""Whatever a drafter proposes, the answer keeps every bit: real executor, CPU kernels."""

import numpy as np
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.drafts import BLOCK, save_draft
from tests.harness import Rig, drafting, job, random_tokens

JOBS = [
    job(random_tokens(21 + 30 * n, n), max_new_tokens=80, temperature=n / 2, seed=n, top_logprobs=2)
    for n in range(3)
]


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def loaded(request, tmp_path_factory):
    draft = str(save_draft(tmp_path_factory.mktemp("draft")))
    rig = Rig(tiny_checkpoint(request.param), speculative_draft_model_path=draft)
    plain = Rig(tiny_checkpoint(request.param), speculative_algorithm="NONE")
    return rig, [plain.alone(command) for command in JOBS]


def script(rig, solo, is_right):
    """Run the random draft model, but report the true tokens where `is_right(position)`."""
    texts = [command.prompt + answer.tokens for command, answer in zip(JOBS, solo, strict=True)]

    def propose(plan):
        rig.executor.propose(plan)
        proposals = []
        for segment in plan.segments:
            at = segment.start
            text = next((t for t in texts if t[at : at + 1] == segment.tokens[:1]), [])
            for position in (at + pick.row for pick in segment.picks):
                token = text[position] if position < len(text) else 0
                proposals.append(token if is_right(position) else (token + 1) % 261)
        return proposals

    rig.runner.propose = propose


DRAFTERS = {"perfect": lambda _: True, "useless": lambda _: False, "partly": lambda n: n % 4 > 0}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ({}, {}),
        ({}, {"chunked_prefill_size": 13, "disable_overlap_schedule": False}),
        ({"pages": 15}, {}),
    ],
    ids=["batched", "chunked and overlapped", "preempted"],
)
def test_any_drafter_gives_the_same_bits(loaded, drafter, layout, arguments):
    rig, solo = loaded
    script(rig.restart(layout, **arguments), solo, DRAFTERS[drafter])
    answers = rig.run(*[drafting(command, BLOCK - 1) for command in JOBS])
    assert answers == solo
    assert bool(rig.scheduler.stats().preemptions) == bool(layout)
    most_accepted = len(answers[0].finish.accepted_histogram) - 1
    assert most_accepted == {"perfect": BLOCK - 1, "useless": 0, "partly": 3}[drafter]


@pytest.mark.parametrize("drafter", ["useless", "partly"])
def test_a_hit_just_after_a_rejected_block(loaded, drafter):
    rig, solo = loaded
    script(rig.restart(), solo, DRAFTERS[drafter])
    cut = rig.submit(drafting(JOBS[0], BLOCK - 1))
    while len(cut.tokens) < 20:
        rig.step()
    rig.scheduler.abort(cut.id)
    rig.drain()
    count, history = len(cut.tokens), JOBS[0].prompt + cut.tokens
    [rest] = rig.run(job(history, max_new_tokens=80 - count, top_logprobs=2, draft_tokens=3))
    assert rest.finish.cached_tokens == len(history) - 1
    assert (rest.tokens, rest.logprobs) == (solo[0].tokens[count:], solo[0].logprobs[count:])


@pytest.mark.parametrize("past_the_stop", [-1, 0, 1, 20])
def test_a_stop_inside_a_block_ends_it(loaded, past_the_stop):
    rig, solo = loaded
    tokens = solo[2].tokens
    at = next(n for n in range(9, 60, BLOCK) if tokens[n] not in tokens[:n])
    command = job(
        JOBS[2].prompt,
        max_new_tokens=at + 1 + past_the_stop,
        temperature=1.0,
        seed=2,
        stop_token_ids=frozenset({tokens[at]}),
        draft_tokens=BLOCK - 1,
    )
    script(rig.restart(), solo, DRAFTERS["perfect"])
    [answer] = rig.run(command)
    assert answer == rig.alone(command) and answer.finish.verify_steps < at / 2
    assert answer.tokens == tokens[: at + 1 + min(0, past_the_stop)]
    assert answer.reason == ("length" if past_the_stop < 0 else "stop")


def test_a_hit_restores_the_drafts_context(loaded):
    rig, solo = loaded
    rig.restart()
    proposals = []
    for hit in (0, len(JOBS[1].prompt) - 1):
        rig.runner.plans.clear()
        [answer] = rig.run(drafting(JOBS[1], BLOCK - 1))
        assert answer == solo[1] and answer.finish.cached_tokens == hit
        proposals.append([plan.segments[0].tokens[1:] for plan in rig.runner.plans[1:]])
    assert proposals[0] == proposals[1]
    assert len(np.unique(proposals[0][:20])) > 1
