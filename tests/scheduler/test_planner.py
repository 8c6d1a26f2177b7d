"""Budgets, preemption, refusal and aborts, in simulated time."""

import itertools

import pytest
from msgspec.structs import replace

from tests.harness import job
from tests.scheduler.simulation import DENSE, HYBRID, POISON, WINDOWED, Simulation, text


def rows(plan):
    return sum(len(segment.tokens) for segment in plan.segments)


def test_a_lone_prompt_is_read_in_whole_chunks():
    simulation = Simulation()
    simulation.run(job(text(4000, 1), max_new_tokens=1))
    assert list(map(rows, simulation.runner.plans)) == [512] * 7 + [416]


@pytest.mark.parametrize("row_seconds", [0.0002, 0.001, 0.004])
def test_a_stream_keeps_flowing_while_a_long_prompt_is_read(row_seconds):
    simulation = Simulation(model={"costs": (0.01, row_seconds, 0)})
    stream = simulation.submit(job(text(20, 1), max_new_tokens=1000))
    simulation.step()
    long, times = simulation.submit(job([7, *text(4000, 2)], max_new_tokens=1)), []
    while not long.finish:
        times.append(simulation.runner.now)
        simulation.step()
        assert len(stream.tokens) == len(times) + 1
    assert max(b - a for a, b in itertools.pairwise(times)) < 0.3
    assert simulation.runner.now < 1.2 * 4000 * row_seconds


@pytest.mark.parametrize("layout", [DENSE, HYBRID, WINDOWED])
@pytest.mark.parametrize(("cached", "new", "steps"), [(0, 30, 1), (0, 700, 7), (5000, 30, 1)])
def test_a_short_prompt_passes_a_long_one(layout, cached, new, steps):
    simulation = Simulation(layout)
    commands = job([7, *text(8000, 1)]), job([8, *text(cached, 2), *text(new, 3)])
    simulation.run(job(commands[1].prompt[: 1 + cached], max_new_tokens=1))
    long = simulation.submit(commands[0])
    simulation.step()
    short = simulation.submit(commands[1])
    for _ in range(steps):
        simulation.step()
    assert short.tokens and not long.tokens
    simulation.drain()
    for command, answer in zip(commands, (long, short), strict=True):
        simulation.check(command, answer)


def test_short_prompts_without_end_leave_a_long_one_half_of_each_step():
    simulation = Simulation()
    long = simulation.submit(job([7, *text(4095, 1)], max_new_tokens=1))
    for step in range(4096 // 256):
        simulation.step()
        for n in range(10):
            simulation.submit(job([10 + n, *text(100, step)], max_new_tokens=1))
    assert long.finish
    assert set(map(rows, simulation.runner.plans)) == {512}


def test_prompts_of_one_length_are_read_one_after_the_other():
    simulation = Simulation()
    first, _ = (simulation.submit(job([7 + n, *text(2047, n)])) for n in range(2))
    for _ in range(2048 // 512):
        simulation.step()
    assert first.tokens


def test_the_youngest_request_is_preempted_and_resumes_from_the_cache():
    simulation = Simulation(replace(DENSE, pages=12))
    commands = [job([10 + n, *text(60, n)], max_new_tokens=50) for n in range(2)]
    old, young = answers = simulation.run(*commands)
    for command, answer in zip(commands, answers, strict=True):
        simulation.check(command, answer)
    assert (old.finish.preemptions, young.finish.preemptions) == (0, 1)
    assert simulation.count_rows() <= 2 * 110 + 16
    assert young.finish.cached_tokens == 0


@pytest.mark.parametrize(
    ("layout", "context_length", "limit"),
    [
        (DENSE, 256, "the context holds 256"),
        (replace(DENSE, pages=16), 1000, "the KV cache holds 256"),
        (replace(WINDOWED, window=512, window_pages=16), 1000, "the KV cache holds 256"),
    ],
)
def test_a_request_that_can_never_fit_is_refused_with_both_sizes(layout, context_length, limit):
    simulation = Simulation(layout, context_length=context_length)
    sizes = [(200, 57), (256, None), (300, 1), (255, None), (256, 0), (200, 56)]
    answers = simulation.run(*[job(text(prompt, 1), max_new_tokens=new) for prompt, new in sizes])
    assert [answer.reason for answer in answers] == ["refused"] * 3 + ["length"] * 3
    assert [len(answer.tokens) for answer in answers] == [0, 0, 0, 1, 0, 56]
    assert "257 tokens" in answers[0].finish.message and limit in answers[0].finish.message


def test_an_abort_frees_its_place_at_once():
    simulation = Simulation(max_running_requests=1)
    running, queued, last = (simulation.submit(job(text(20, n))) for n in range(3))
    simulation.step()
    for request_id in (running.id, queued.id, running.id, -5):
        simulation.scheduler.abort(request_id)
    simulation.step()
    assert (running.reason, queued.reason, len(last.tokens)) == ("abort", "abort", 1)


@pytest.mark.parametrize("overlap", [False, True])
def test_nan_logits_fail_one_request_alone(overlap):
    simulation = Simulation(disable_overlap_schedule=not overlap)
    prompt = text(40, 1)
    commands = [job(prompt), job([*prompt, POISON]), job([POISON, *prompt], score_from=1)]
    answers = simulation.run(*commands)
    assert [answer.reason for answer in answers] == ["length", "failed", "failed"]
    simulation.check(commands[0], answers[0])


def test_overlap_carries_tokens_unless_a_request_needs_them():
    for sampling, carried in (({"min_new_tokens": 5}, 15), ({"presence_penalty": 1.0}, 0)):
        simulation = Simulation(disable_overlap_schedule=False)
        simulation.run(job(text(20, 1), **sampling))
        segments = [plan.segments[0] for plan in simulation.runner.plans]
        assert len(segments) == 16
        assert sum(segment.carried_from >= 0 for segment in segments) == carried
        assert simulation.runner.most_in_flight == (2 if carried else 1)


def test_a_leak_is_noticed_when_idle():
    simulation = Simulation()
    simulation.scheduler._cache.pools["pages"].take()
    with pytest.raises(RuntimeError, match="1 pages are in use"):
        simulation.run(job([1, 2]))


def test_stats_add_up():
    simulation = Simulation(speculative_algorithm="DFLASH", model={"accuracy": 1})
    for _ in range(2):
        [answer] = simulation.run(job(text(40, 1), max_new_tokens=23, draft_tokens=3))
    finish, stats = answer.finish, simulation.scheduler.stats()
    assert (finish.verify_steps, finish.proposed_drafts) == (6, 16)
    assert finish.accepted_histogram == [0, 1, 0, 5]
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (80, 39, 46)
    assert (stats.steps, stats.verify_steps, stats.verified_tokens) == (14, 12, 44)
    assert stats.free["pages"] + stats.evictable["pages"] == stats.total["pages"]
