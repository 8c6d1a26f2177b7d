"""The adaptive draft length, in simulated time: it gains where it can, and never loses much."""

import pytest

from samewise.speculative.length import Timing
from tests.harness import job
from tests.scheduler.simulation import DENSE, HYBRID, Simulation, text

RANDOM_TEXT, COUNTING = 0, 100  # how predictable the simulated model is


def speed_up(algorithm, requests, layout=DENSE, **model):
    seconds = []
    for name in ("NONE", algorithm):
        simulation = Simulation(layout, model, speculative_algorithm=name)
        commands = [
            job(text(30, seed), max_new_tokens=400, draft_tokens=None) for seed in range(requests)
        ]
        simulation.check(commands[0], simulation.run(*commands)[0])
        seconds.append(simulation.runner.now)
    return seconds[0] / seconds[1]


@pytest.mark.parametrize("requests", [1, 12])
@pytest.mark.parametrize("row_seconds", [0.0002, 0.004])
def test_poor_drafts_cost_under_three_percent(requests, row_seconds):
    model = {"predictability": RANDOM_TEXT, "costs": (0.01, row_seconds, 0.005)}
    assert speed_up("NGRAM", requests, **model) > 0.97
    assert speed_up("DFLASH", requests, accuracy=0, **model) > 0.97


@pytest.mark.parametrize("layout", [DENSE, HYBRID])
def test_good_drafts_grow_long(layout):
    assert speed_up("NGRAM", 1, layout, predictability=COUNTING) > 4.5
    assert speed_up("DFLASH", 1, layout, accuracy=1) > 3
    assert speed_up("DFLASH", 1, layout, accuracy=0.6) > 1.25


def test_drafting_comes_back_when_the_drafter_recovers():
    simulation = Simulation(model={"accuracy": 0}, speculative_algorithm="DFLASH")
    command = job(text(30, 1), max_new_tokens=600, draft_tokens=None)
    [useless] = simulation.run(command)
    simulation.runner.accuracy = 1
    [perfect] = simulation.run(command)
    assert useless.finish.proposed_drafts < 60
    assert perfect.finish.verify_steps < 400


def test_a_request_may_fix_its_length_or_opt_out():
    simulation = Simulation(model={"accuracy": 0}, speculative_algorithm="DFLASH")
    jobs = [job(text(30, n), max_new_tokens=50, draft_tokens=n) for n in (0, 3, 30)]
    simulation.run(*jobs)
    lengths = {tuple(len(s.tokens) for s in p.segments) for p in simulation.runner.plans[1:40]}
    assert lengths == {(1, 4, simulation.runner.block_size)}


@pytest.mark.parametrize(("predictability", "drafts"), [(RANDOM_TEXT, False), (COUNTING, True)])
def test_overlap_is_given_up_only_for_drafts_that_beat_it(predictability, drafts):
    model = {"predictability": predictability, "costs": (0.001, 0.00001, 0)}
    simulation = Simulation(
        model=model, speculative_algorithm="NGRAM", disable_overlap_schedule=False
    )
    simulation.run(job(text(30, 1), max_new_tokens=300, draft_tokens=None))
    plans = simulation.runner.plans
    overlapped = sum(plan.segments[0].carried_from >= 0 for plan in plans)
    assert len(plans) < 60 if drafts else overlapped > 0.9 * len(plans)


def test_timing_is_not_fooled_by_a_call_that_compiled():
    timing = Timing()
    for call, rows in enumerate([200, 1, 1, 3, 1, 5, 1, 2, 1, 4, 1]):
        timing.add(rows, 0.01 + 0.001 * rows + 30 * (call in (0, 3)))
    assert timing.estimate(1) == pytest.approx((0.011, 0.001))
