"""Any order of arrivals, aborts, flushes and steps, on any pools, gives each request its answer."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from samewise.contracts.cache import CacheLayout
from tests.harness import job
from tests.scheduler.simulation import POISON, VOCABULARY, Simulation

SAMPLINGS = [
    {},
    {"stop_token_ids": frozenset({3})},
    {"stop_token_ids": frozenset({0, 4}), "min_new_tokens": 9},
    {"logit_bias": {2: -100.0, 5: 0.5}},
    {"frequency_penalty": 0.25, "presence_penalty": 0.5},
    {"repetition_penalty": 2.0},
]


class Serving(RuleBasedStateMachine):
    simulation = None

    @initialize(
        page_size=st.sampled_from([4, 1, 16]),
        tokens=st.sampled_from([160, 48, 320, 2000]),
        window=st.sampled_from([0, 7, 32]),
        window_tokens=st.sampled_from([96, 16, 48, 2000]),
        slots=st.sampled_from([0, 3, 1, 6, 50]),
        chunk=st.sampled_from([24, 3, 256]),
        running=st.sampled_from([8, 1, 3]),
        overlap=st.booleans(),
        drafter=st.sampled_from(["NGRAM", "DFLASH", "NONE"]),
        reuse=st.sampled_from(["extra_buffer", "extra_buffer", "no_buffer", None]),
        random=st.randoms(use_true_random=True),
    )
    def start(
        self, page_size, tokens, window, window_tokens, slots, chunk, running, overlap, drafter,
        reuse, random,
    ):  # fmt: skip
        window_pages = window_tokens // page_size if window else 0
        self.simulation = Simulation(
            CacheLayout(page_size, tokens // page_size, window, window_pages, slots),
            context_length=300,
            chunked_prefill_size=chunk,
            max_running_requests=running,
            disable_overlap_schedule=not overlap,
            speculative_algorithm=drafter,
            disable_radix_cache=reuse is None,
            mamba_radix_cache_strategy=reuse or "no_buffer",
            mamba_track_interval=40,
        )
        self.scheduler, self.random = self.simulation.scheduler, random
        self.seen, self.unchecked = [], []

    def new_job(self):
        """Most prompts start with some of an earlier prompt and its answer."""
        random, prompt = self.random, []
        if self.seen and random.random() < 0.8:
            command, answer = random.choice(self.seen)
            prompt = [token for token in command.prompt + answer.tokens if token != POISON]
            prompt = prompt[: random.choice([None, len(command.prompt), random.randrange(100)])]
        more = random.choice([0, 1, 5, 20, 70]) or int(not prompt)
        prompt += random.choices(range(VOCABULARY), k=more) + [POISON] * (random.random() < 0.05)
        return job(
            prompt,
            max_new_tokens=random.choice([0, 1, 2, 10, 10, 30, 30, 70, None]),
            draft_tokens=random.choice([None, None, 0, 1, 5, 20]),
            score_from=random.randint(1, len(prompt)) if random.random() < 0.15 else None,
            cache_salt=random.choice([None, None, None, "a"]),
            **random.choice([{}, random.choice(SAMPLINGS)]),
        )

    def submit(self, command):
        entry = command, self.simulation.submit(command)
        self.seen.append(entry)
        self.unchecked.append(entry)
        return entry[1]

    @rule(requests=st.integers(1, 4), copies=st.sampled_from([1, 3]), steps=st.integers(0, 8))
    def arrive(self, requests, copies, steps):
        for command in [self.new_job() for _ in range(requests)] * copies:
            self.submit(command)
        self.advance(steps)

    @rule(steps=st.integers(1, 40))
    def advance(self, steps):
        for _ in range(steps):
            self.simulation.step()
            self.pools_hold_what_running_requests_use()

    @precondition(lambda self: self.simulation.open)
    @rule()
    def abort(self):
        self.scheduler.abort(self.random.choice(list(self.simulation.open)))

    @rule()
    def flush(self):
        self.scheduler.flush_cache()
        assert not any(self.scheduler.stats().evictable.values())

    @precondition(lambda self: 0 < len(self.simulation.open) < 4)
    @rule()
    def later_arrivals_starve_nobody(self):
        """Each earlier request needs at most a step for each token, whoever else arrives."""
        earlier = set(self.simulation.open)
        prompt = self.seen[-1][0].prompt[:20]
        for _ in range(len(earlier) * (self.scheduler.max_total_tokens + 10)):
            if not earlier & self.simulation.open.keys():
                return
            if len(self.simulation.open) < 12:
                self.submit(job(prompt, max_new_tokens=5))
            self.simulation.step()
        raise AssertionError("an earlier request is still open")

    @invariant()
    def answers_are_the_models_own(self):
        for command, answer in self.unchecked:
            if answer.finish:
                self.simulation.check(command, answer)
        self.unchecked = [entry for entry in self.unchecked if not entry[1].finish]

    @invariant()
    def pools_hold_what_running_requests_use(self):
        running = self.scheduler._queues.running.values()
        held = {
            "pages": {page for request in running for page in request.pages},
            "window_pages": {page for request in running for page in request.window_pages},
            "state_slots": {request.state for request in running},
        }
        for name, pool in self.scheduler._cache.pools.items():
            everything = sorted([*held[name] - {0}, *pool.free, *pool.evictable])
            assert everything == list(range(1, pool.size + 1)), name

    def teardown(self):
        if self.simulation:
            for _ in range(len(self.simulation.open) * 310 + 2):
                if self.scheduler.busy:
                    self.simulation.step()
            assert not self.simulation.open
            self.answers_are_the_models_own()
            self.scheduler.flush_cache()
            assert self.scheduler.stats().free == self.scheduler.stats().total


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=150,
    stateful_step_count=20,
    phases=[Phase.generate],  # the requests come from one seed, which cannot be shrunk
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
