"""How much a later request finds, for each kind of cache. The simulation checks what it finds."""

import numpy as np
import pytest
from msgspec.structs import replace

from samewise.cache import common_length
from tests.harness import job
from tests.scheduler.simulation import DENSE, HYBRID, WINDOWED, Simulation, text

KINDS = {
    "dense": DENSE,
    "hybrid": HYBRID,
    "windowed": WINDOWED,
    "both": replace(WINDOWED, state_slots=64),
    "large pages": replace(HYBRID, page_size=256, pages=128),
}


@pytest.fixture(params=KINDS)
def layout(request):
    return KINDS[request.param]


@pytest.fixture(params=["plain", "overlapped", "drafting"])
def simulation(request, layout):
    return Simulation(
        layout,
        disable_overlap_schedule=request.param != "overlapped",
        speculative_algorithm="NGRAM",
    ), (4 if request.param == "drafting" else 0)


def cached(simulation, prompt, **sampling):
    [answer] = simulation.run(command := job(prompt, **{"max_new_tokens": 2} | sampling))
    simulation.check(command, answer)
    return answer.finish.cached_tokens


def test_a_repeated_prompt_recomputes_one_token(simulation):
    simulation, draft_tokens = simulation
    for length in (1, 15, 16, 17, 32, 700):
        prompt = text(length, length)
        cached(simulation, prompt, max_new_tokens=300, draft_tokens=draft_tokens)
        assert cached(simulation, prompt) == length - 1


@pytest.mark.parametrize("cut", [0, 1, 7, 64, 300, 305, 364])
def test_the_next_turn_recomputes_at_most_64_shared_tokens(simulation, cut):
    """A stop string cuts the answer short; a thinking template drops it and the prompt's end."""
    simulation, draft_tokens = simulation
    prompt = text(700, 1)
    [answer] = simulation.run(job(prompt, max_new_tokens=300, draft_tokens=draft_tokens))
    shared = (prompt + answer.tokens)[: 1000 - cut]
    assert len(shared) - 64 <= cached(simulation, [*shared, 7, *text(30, 2)]) <= len(shared)


@pytest.mark.parametrize("by_chance", [0, 9])
def test_the_third_request_finds_a_system_prompt(layout, by_chance):
    simulation, system = Simulation(layout), text(700, 1)
    for seed in (2, 3):
        cached(simulation, [*system, *[5] * by_chance, seed, *text(2000, seed)])
    assert cached(simulation, [*system, 4, *text(50, 4)]) >= len(system) - 64


def test_a_long_prompt_can_be_resumed_at_intervals():
    simulation, prompt = Simulation(HYBRID, mamba_track_interval=200), text(1000, 1)
    cached(simulation, prompt)
    assert cached(simulation, [*prompt[:750], 7]) == 600


def test_requests_that_arrive_together_compute_their_prefix_once(layout):
    simulation, system = Simulation(layout), text(700, 1)
    commands = [job([*system, 10 + n, *text(19, n)], max_new_tokens=1) for n in range(6)]
    answers = simulation.run(*commands)
    assert [answer.finish.cached_tokens for answer in answers] == [0] + [700] * 5
    assert simulation.count_rows() == 700 + 6 * 20
    assert len(simulation.runner.plans) == 3


def test_choices_compute_their_prompt_once(layout):
    simulation = Simulation(layout)
    simulation.run(*[job(text(11, 1), max_new_tokens=3, choice=n) for n in range(8)])
    assert simulation.count_rows() == 10 + 8 * 3


def test_a_salt_keeps_tenants_apart(layout):
    simulation, prompt = Simulation(layout), text(100, 1)
    hits = [cached(simulation, prompt, cache_salt=salt) for salt in ("a", "a", "b", "", None)]
    assert hits == [0, 99, 0, 0, 0]
    together = simulation.run(job(text(90, 2), cache_salt="c"), job(text(90, 2), cache_salt="d"))
    assert [answer.finish.cached_tokens for answer in together] == [0, 0]


def test_a_salt_leaves_nothing_behind_once_its_pages_are_gone():
    simulation = Simulation(replace(HYBRID, pages=8, state_slots=4))
    for salt in range(100):
        cached(simulation, text(20, 1), cache_salt=str(salt))
    assert len(simulation.scheduler._cache._tree._roots) <= 8


def test_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(replace(DENSE, pages=15))
    a, b, c = ([10 + n, *text(90, n)] for n in range(3))
    for prompt in (a, b, a, c):
        cached(simulation, prompt)
    assert cached(simulation, a) == 90
    assert cached(simulation, b) < 64


def test_hits_are_exact_to_the_token_among_many_siblings():
    simulation, seen = Simulation(), []
    for seed in range(150):
        prompt = [token % 2 for token in text(24, seed)]
        longest = max((common_length(prompt[:-1], other) for other in seen), default=0)
        assert cached(simulation, prompt, max_new_tokens=1) == longest
        seen.append(prompt)


def test_freed_pages_are_used_again_before_untouched_ones():
    simulation = Simulation(disable_radix_cache=True)
    for seed in range(10):
        assert cached(simulation, text(100, seed % 2)) == 0
    tables = [segment.pages for plan in simulation.runner.plans for segment in plan.segments]
    assert len(set(np.frombuffer(b"".join(tables), np.int32))) == 7


def test_no_buffer_keeps_only_the_state_that_a_request_ends_with():
    simulation, prompt = Simulation(HYBRID, mamba_radix_cache_strategy="no_buffer"), text(300, 1)
    [answer] = simulation.run(job(prompt, max_new_tokens=100))
    assert simulation.scheduler.stats().evictable["state_slots"] == 1
    assert cached(simulation, prompt + answer.tokens + text(9, 2)) == 399
    assert cached(simulation, prompt) == 0


def test_a_snapshot_is_not_overwritten_in_the_step_that_resumes_from_it():
    simulation, prompt = Simulation(replace(HYBRID, state_slots=2)), text(30, 1)
    cached(simulation, prompt)
    resumed, _ = simulation.run(job(prompt), job([7, 7, 7]))
    assert resumed.finish.cached_tokens == 29
    assert [len(plan.segments) for plan in simulation.runner.plans[2:4]] == [1, 2]


def test_one_state_slot_is_enough_to_serve_and_to_go_on():
    simulation, prompt = Simulation(replace(HYBRID, state_slots=1)), text(300, 1)
    [answer] = simulation.run(job(prompt, max_new_tokens=100))
    assert cached(simulation, prompt + answer.tokens) == 399


@pytest.mark.parametrize(
    "layout", [replace(HYBRID, state_slots=16), replace(WINDOWED, window_pages=100)]
)
def test_a_long_generation_does_not_evict_other_resume_points(layout):
    simulation, prompt = Simulation(layout), text(300, 1)
    cached(simulation, prompt)
    cached(simulation, [7, 7], max_new_tokens=3000)
    assert cached(simulation, prompt) == 299


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("draft_tokens", [0, 7])
def test_a_decoding_request_pins_one_window(overlap, draft_tokens):
    simulation = Simulation(
        WINDOWED, speculative_algorithm="DFLASH", disable_overlap_schedule=not overlap
    )
    command = job(text(8 * 128, 1), max_new_tokens=200, draft_tokens=draft_tokens)
    [answer] = simulation.run(command)
    simulation.check(command, answer)
    tables = [plan.segments[0].window_pages for plan in simulation.runner.plans[2:]]
    pinned = max(np.count_nonzero(np.frombuffer(table, np.int32)) for table in tables)
    assert pinned * 16 <= 128 + draft_tokens + 2 * 16
