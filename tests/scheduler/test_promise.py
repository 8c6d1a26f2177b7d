"""On the real executor and the CPU kernels: an answer depends on its request alone, bit for bit."""

import functools
import json

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.checkpoints import tiny_checkpoint
from tests.harness import Rig, drafting, job, random_tokens

SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "top_logprobs": 3}
FAMILIES = ["llama", "qwen3_5", "gemma3"]  # dense, hybrid and windowed


@functools.cache
def load(family, **arguments):
    return Rig(tiny_checkpoint(family), max_total_tokens=16384, **arguments)


@pytest.fixture(params=FAMILIES)
def rig(request):
    return load(request.param).restart()


@pytest.fixture
def dense():
    return load("llama").restart()


@functools.cache
def mixed_jobs(family):
    """Greedy and seeded requests, some with a common prefix, and their answers alone."""
    system = random_tokens(70, 0)
    jobs = [
        job(
            system * (n % 3 > 0) + random_tokens(3 + 11 * n, n),
            max_new_tokens=40,
            seed=n,
            **SAMPLED if n % 2 else {},
        )
        for n in range(8)
    ]
    return jobs, [load(family).restart().alone(command) for command in jobs]


def hits(answers):
    return [answer.finish.cached_tokens for answer in answers]


@pytest.mark.parametrize("family", FAMILIES)
class TestMixedRequests:
    def test_batched_and_cached(self, family):
        jobs, solo = mixed_jobs(family)
        rig = load(family).restart()
        assert (cold := rig.run(*jobs)) == solo
        assert max(len(plan.segments) for plan in rig.runner.plans) == len(jobs)
        assert sum(hit >= 70 for hit in hits(cold)) == 4
        assert (warm := rig.run(*jobs)) == solo
        assert hits(warm) == [len(command.prompt) - 1 for command in jobs]

    @pytest.mark.parametrize("chunk", [1, 7, 50])
    def test_chunked(self, family, chunk):
        jobs, solo = mixed_jobs(family)
        rig = load(family).restart(chunked_prefill_size=chunk)
        assert rig.run(*jobs[:5]) == solo[:5]
        assert max(sum(len(s.tokens) for s in plan.segments) for plan in rig.runner.plans) == chunk

    @pytest.mark.parametrize("reuse", [True, False])
    @pytest.mark.parametrize("overlap", [False, True])
    def test_preempted(self, family, reuse, overlap):
        jobs, solo = mixed_jobs(family)
        rig = load(family).restart(
            {"pages": 17}, disable_radix_cache=not reuse, disable_overlap_schedule=not overlap
        )
        assert (answers := rig.run(*jobs)) == solo
        assert any(answer.finish.preemptions for answer in answers)

    def test_passing_a_long_prompt(self, family):
        jobs, solo = mixed_jobs(family)
        rig, long = load(family).restart(chunked_prefill_size=24), job(random_tokens(600, 99))
        assert rig.run(long, *jobs[:3]) == [rig.alone(long), *solo[:3]]
        first, second = rig.runner.plans[1].segments[:2]
        assert (first.start, second.start) == (24, 0)

    def test_overlapped(self, family):
        jobs, solo = mixed_jobs(family)
        rig = load(family).restart(disable_overlap_schedule=False)
        assert rig.run(*jobs) == solo
        carried = [s.carried_from >= 0 for plan in rig.runner.plans for s in plan.segments]
        assert sum(carried) == 39 * len(jobs)

    def test_other_threads_pages_and_limits(self, family):
        jobs, solo = mixed_jobs(family)
        assert load(family, threads=3, page_size=32, context_length=200).run(*jobs) == solo

    def test_scoring_gives_the_logprobs_of_generation(self, family):
        jobs, solo = mixed_jobs(family)
        rig, prompt = load(family).restart(chunked_prefill_size=25), jobs[1].prompt
        scoring = job(
            prompt + solo[1].tokens, max_new_tokens=0, score_from=len(prompt), top_logprobs=3
        )
        answers = [answer for _ in range(3) for answer in rig.run(scoring)]
        assert [answer.prompt_logprobs for answer in answers] == [solo[1].logprobs] * 3
        assert hits(answers)[::2] == [0, len(prompt) - 1]


@pytest.mark.parametrize("length", [15, 16, 17, 32])
def test_a_fully_cached_prompt(rig, length):
    [cold], [warm] = (rig.run(job(random_tokens(length, 1))) for _ in range(2))
    assert warm == cold and warm.finish.cached_tokens == length - 1


def test_cancelling_shared_requests_harms_no_other(rig):
    jobs = [job(random_tokens(128, 0) + random_tokens(5, n), max_new_tokens=40) for n in range(8)]
    jobs += [job(random_tokens(60, n)) for n in (10, 11)]
    solo = list(map(rig.alone, jobs))
    rig.restart({"pages": 28}, disable_overlap_schedule=False)
    answers = list(map(rig.submit, jobs[:8]))
    while len(answers[2].tokens) < 3:
        rig.step()
    for n in (0, 2):
        rig.scheduler.abort(answers[n].id)
    answers[0], answers[2], *unrelated = rig.run(jobs[0], jobs[2], *jobs[8:])
    assert answers + unrelated == solo
    assert rig.scheduler.stats().preemptions
    rig.scheduler.flush_cache()
    assert rig.scheduler.stats().free == rig.scheduler.stats().total


def test_forty_prompts_cold_warm_and_batched_in_bfloat16():
    rig = load("llama", dtype="bfloat16").restart()
    jobs = [job(random_tokens(20 + 3 * n, n)) for n in range(40)]
    cold, warm = ([rig.run(command)[0] for command in jobs] for _ in range(2))
    assert cold == warm == rig.restart().run(*jobs)
    assert min(hits(warm)) >= 19


def test_only_the_same_salt_hits(rig):
    salted = [job(random_tokens(200, 1), cache_salt=salt) for salt in ("a", "a", "b", None)]
    assert hits(rig.run(command)[0] for command in salted) == [0, 199, 0, 0]


def test_choices_differ_and_repeat(dense):
    jobs = [job(random_tokens(30, 1), temperature=1.0, seed=7, choice=n) for n in range(4)]
    answers = dense.run(*jobs)
    assert len({tuple(answer.tokens) for answer in answers}) == 4
    assert answers == list(map(dense.alone, jobs))


class TestHybrid:
    """Twenty prompts, each run cold and then four times from the cache, for 192 greedy tokens."""

    JOBS = tuple(job(random_tokens(30 + 9 * n, n), max_new_tokens=192) for n in range(20))
    FULL_HITS = tuple(len(command.prompt) - 1 for command in JOBS)

    @pytest.fixture(scope="class")
    @classmethod
    def cold(cls):
        return [load("qwen3_5").restart().alone(command) for command in cls.JOBS]

    def test_one_at_a_time(self, cold):
        rig = load("qwen3_5").restart()
        for command, first, hit in zip(self.JOBS, cold, self.FULL_HITS, strict=True):
            answers = [rig.run(command)[0] for _ in range(5)]
            assert answers == [first] * 5 and hits(answers[1:]) == [hit] * 4

    @pytest.mark.parametrize("chunk", [512, 37])
    def test_concurrent_and_chunked(self, cold, chunk):
        rig = load("qwen3_5").restart(chunked_prefill_size=chunk)
        assert rig.run(*self.JOBS) == cold
        answers = rig.run(*self.JOBS * 4)
        assert answers == cold * 4 and hits(answers) == [*self.FULL_HITS] * 4

    def test_preempted(self, cold):
        rig = load("qwen3_5").restart({"pages": 100})
        answers = rig.run(*[command for command in self.JOBS for _ in range(5)])
        assert answers == [answer for answer in cold for _ in range(5)]
        assert rig.scheduler.stats().preemptions and any(hits(answers))

    def test_with_snapshots_evicted(self, cold):
        rig = load("qwen3_5").restart({"state_slots": 12})
        answers = rig.run(*[command for command in self.JOBS for _ in range(2)])
        assert answers == [answer for answer in cold for _ in range(2)] and any(hits(answers))
        [again] = rig.run(self.JOBS[0])
        assert again == cold[0] and again.finish.cached_tokens == 0

    def test_restarted(self, cold):
        assert Rig(tiny_checkpoint("qwen3_5")).run(*self.JOBS) == cold

    @pytest.mark.parametrize("strategy", ["extra_buffer", "no_buffer"])
    def test_the_next_turn(self, cold, strategy):
        rig = load("qwen3_5").restart(mamba_radix_cache_strategy=strategy)
        history = self.JOBS[3].prompt + cold[3].tokens
        turn = job(history + random_tokens(9, 99))
        solo, _, [warm] = rig.alone(turn), rig.run(self.JOBS[3]), rig.run(turn)
        assert warm == solo and warm.finish.cached_tokens == len(history) - 1


def test_a_window_model_runs_in_one_window_of_pages():
    rig = load("gemma3").restart()
    window, command = rig.runner.layout.window, job(random_tokens(200, 1), max_new_tokens=50)
    assert len(command.prompt) >= 8 * window
    solo = rig.alone(command)
    tables = [plan.segments[0].window_pages for plan in rig.runner.plans[1:]]
    assert max(np.count_nonzero(np.frombuffer(t, np.int32)) for t in tables) <= window // 16 + 2
    assert rig.restart({"window_pages": window // 16 + 2}).run(command) == [solo]


class TestNgrams:
    """The tiny models fall into loops, which n-grams foresee."""

    PROMPT = random_tokens(20, 3) * 3

    @pytest.fixture(params=FAMILIES[:2])
    def rig(self, request):
        return load(request.param).restart()

    def looping(self, **sampling):
        bias = dict.fromkeys(range(10, 13), 30.0)
        return job(self.PROMPT, **{"max_new_tokens": 60, "logit_bias": bias} | sampling)

    @pytest.mark.parametrize("draft_tokens", [None, 5])
    @pytest.mark.parametrize(
        "sampling",
        [
            {},
            {"temperature": 0.7, "min_p": 0.3},
            {"frequency_penalty": 0.4, "presence_penalty": 0.5},
            {"repetition_penalty": 1.5},
            {"stop_token_ids": frozenset(range(10, 12)), "min_new_tokens": 40},
        ],
        ids=str,
    )
    def test_settings_apply_at_every_drafted_position(self, rig, sampling, draft_tokens):
        command = self.looping(**sampling)
        solo, [drafted] = rig.alone(command), rig.run(drafting(command, draft_tokens))
        assert drafted == solo
        assert draft_tokens is None or sum(drafted.finish.accepted_histogram[1:])

    def test_a_banned_token_is_never_accepted(self, rig):
        command = job([77] * 30, logit_bias={77: -100.0}, draft_tokens=4)
        [answer] = rig.run(command)
        assert answer == rig.alone(command) and 77 not in answer.tokens

    def grammar_job(self, rig, prompt, grammar, **sampling):
        tokenizer = Tokenizer.from_file(f"{rig.context.args.tokenizer_path}/tokenizer.json")
        settings = {"max_new_tokens": 200, "stop_token_ids": frozenset({2}), "draft_tokens": 6}
        command = job(tokenizer.encode(prompt).ids, grammar=grammar, **settings | sampling)
        [answer] = rig.run(command)
        assert answer == rig.alone(command)
        return answer, tokenizer.decode(answer.tokens)

    def test_drafts_are_trimmed_to_the_grammar(self, rig):
        colours = {
            "type": "array",
            "items": {"enum": ["red", "rose"]},
            "minItems": 3,
            "maxItems": 3,
        }
        schema = {"properties": {"colours": colours}, "required": ["colours"], "type": "object"}
        schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
        answer, text = self.grammar_job(
            rig, '{"colours":["ruby","rust",7]}' * 3, LLMatcher.grammar_from_json_schema(schema)
        )
        assert len(json.loads(text)["colours"]) == 3
        assert set(json.loads(text)["colours"]) <= {"red", "rose"}
        assert answer.reason == "stop" and len(answer.finish.accepted_histogram) > 4

    def test_a_grammar_that_cannot_roll_back(self, dense):
        grammar = 'start: run "!"\nrun[max_tokens=50]: /(ab){4}/'
        answer, text = self.grammar_job(dense, "abababab", grammar)
        assert text == "abababab!" and answer.finish.proposed_drafts

    def test_a_grammar_ends_the_request_before_its_least_length(self, dense):
        answer, text = self.grammar_job(dense, "yes yes", 'start: "yes"', min_new_tokens=50)
        assert (text, answer.reason) == ("yes", "stop")

    @pytest.mark.parametrize("stop", [2, 1], ids=["the model's", "the request's"])
    def test_an_open_ended_grammar_ends_with_a_stop_token(self, dense, stop):
        settings = {"logit_bias": {stop: 50.0}, "stop_token_ids": frozenset({2, stop})}
        answer, text = self.grammar_job(dense, "abab", "start: /(ab){3,}/", **settings)
        assert (text, answer.tokens[-1], answer.reason) == ("ababab", stop, "stop")


def test_a_broken_grammar_is_refused_and_harms_no_other(dense):
    good, bad = dense.run(job([5, 6]), job([5, 6], grammar="start: /(/"))
    assert good == dense.alone(job([5, 6]))
    assert (bad.reason, bad.tokens) == ("refused", []) and "regex" in bad.finish.message
