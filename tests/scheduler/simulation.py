"""A model whose every output depends on the whole prefix, and a runner that caches it literally.

A position's cache entry, and the state after it, is a hash of all tokens up to it. The runner reads
entries only from where a plan points, and asserts that they chain up.
"""

import random
import struct
from collections import Counter, deque

import numpy as np

from samewise.args import Context, ModelConfig, ServerArgs
from samewise.contracts.cache import NULL_PAGE, NULL_SLOT, CacheLayout
from samewise.contracts.plan import StepResult
from samewise.contracts.platform import Platform
from samewise.scheduler import Scheduler
from tests.harness import Driver

VOCABULARY = 6
POISON = 99  # a prompt token that makes the logits NaN
MASK = 98
MODULUS = (1 << 31) - 1
GARBAGE = -1


def extend(digest, token):
    return (digest * 48271 + token + 1) % MODULUS


def list_digests(tokens, digest=0):
    return [digest := extend(digest, token) for token in tokens]


def logits(digest, token, predictability):
    """Counting up is the likeliest way on, so that the text repeats itself."""
    scores = [(digest >> 4 * index) % 16 / 4 - 1 for index in range(VOCABULARY)]
    scores[(token + 1) % VOCABULARY] += predictability
    return scores


def logprob(digest, token):
    return -float(extend(digest, token))


def expected(command, max_length, predictability):
    """The tokens, logprobs and reason of a request, computed with no scheduler."""
    prompt, sampling = command.prompt, command.sampling
    count = sampling.max_new_tokens
    count = max(1, max_length - len(prompt)) if count is None else count
    if len(prompt) + count > max_length:
        return [], [], "refused"
    if prompt[-1] == POISON and count:
        return [], [], "failed"
    tokens, values, digest = [], [], list_digests(prompt)[-1]
    while len(tokens) < count:
        scores, counts = logits(digest, (prompt + tokens)[-1], predictability), Counter(tokens)
        for token, score in enumerate(scores):
            if counts[token] or token in prompt:
                penalty = sampling.repetition_penalty
                score = score / penalty if score > 0 else score * penalty
            score += sampling.logit_bias.get(token, 0) - sampling.frequency_penalty * counts[token]
            score -= sampling.presence_penalty * bool(counts[token])
            banned = token in sampling.stop_token_ids and len(tokens) < sampling.min_new_tokens
            scores[token] = -np.inf if banned else score
        tokens.append(token := scores.index(max(scores)))
        values.append(logprob(digest, token))
        digest = extend(digest, token)
        if token in sampling.stop_token_ids:
            return tokens, values, "stop"
    return tokens, values, "length"


class Pages:
    def __init__(self, count, size):
        self.size = size
        self.entries = np.full((count + 1, size, 2), GARBAGE)  # (token, digest)

    def locate(self, table, first, end):
        table, positions = np.frombuffer(table, np.int32), np.arange(first, end)
        pages = table[positions // self.size]
        assert NULL_PAGE not in pages
        return pages, positions % self.size

    def copy(self, copies):
        for source, target in copies:
            self.entries[target] = self.entries[source]


class SimulatedRunner:
    """Its clock runs by a cost model: seconds for a step, for a row, and for a draft's pass."""

    mask_token, block_size = MASK, 8
    launch_seconds = 0.0005  # of the host's time, which overlap hides

    def __init__(self, layout, args, predictability=3, accuracy=0.7, costs=(0.01, 0.001, 0.004)):
        self.layout, self.args = layout, args
        self.predictability, self.accuracy, self.costs = predictability, accuracy, costs
        self.pages = Pages(layout.pages, layout.page_size)
        self.window_pages = Pages(layout.window_pages, layout.page_size)
        self.states = [0] + [GARBAGE] * layout.state_slots
        self.results, self.plans, self.now = deque(), [], 0.0
        self.most_in_flight, self._done_at = 0, 0.0
        self._last_tokens, self._last_digests = [], None

    def launch(self, plan):
        assert plan.segments and len(self.results) < 2
        self._check_capacity(plan)
        self.plans.append(plan)
        self.pages.copy(plan.page_copies)
        self.window_pages.copy(plan.window_page_copies)
        inputs = [
            [self._last_tokens[s.carried_from]] if s.carried_from >= 0 else s.tokens
            for s in plan.segments
        ]
        digests = [
            list_digests(tokens, self._digest_before(segment))
            for segment, tokens in zip(plan.segments, inputs, strict=True)
        ]
        rows = list(zip(plan.segments, inputs, digests, strict=True))
        # All write before any reads, so that two who share a page wrongly spoil it for each other.
        for segment, tokens, hashes in rows:
            self._write(segment, list(zip(tokens, hashes, strict=True)))
        result = StepResult([], [], {})
        for segment, tokens, hashes in rows:
            assert self._read_context(segment, segment.start + len(tokens)) == hashes[-1]
            for pick in segment.picks:
                self._pick(pick, tokens[pick.row], hashes[pick.row], result)
        if self.layout.state_slots:
            self._run_states(
                [(s.state_source, self._digest_before(s), s.state_saves, h) for s, _, h in rows]
            )
        self.now += self.launch_seconds
        self._done_at = max(self.now, self._done_at) + self.costs[0]
        self._done_at += self.costs[1] * sum(map(len, inputs))
        self.results.append((result, self._done_at))
        self.most_in_flight = max(self.most_in_flight, len(self.results))
        self._last_tokens = result.tokens
        self._last_digests = digests if plan.commit_follows else None

    def collect(self):
        result, done_at = self.results.popleft()
        self.now = max(self.now, done_at)
        return result

    def commit(self, commits):
        runs = []
        for commit in commits:
            hashes = self._last_digests[commit.segment]
            assert all(row >= commit.first_row for row, _ in commit.state_saves)
            before = hashes[commit.first_row - 1]
            runs.append((commit.state_source, before, commit.state_saves, hashes))
        self._run_states(runs)

    def propose(self, plan):
        self._check_capacity(plan)
        self.now += self.costs[2]
        for segment in plan.segments:
            assert set(segment.tokens[1:]) == {MASK}
            self._write(segment, [(GARBAGE, GARBAGE)] * len(segment.tokens))
        proposals = []
        for segment in plan.segments:
            digest, token = self._read_context(segment, segment.start), segment.tokens[0]
            assert [pick.row for pick in segment.picks] == list(range(1, len(segment.picks) + 1))
            for _ in segment.picks:
                scores = logits(digest := extend(digest, token), token, self.predictability)
                wrong = digest * 7919 % 1009 / 1009 >= self.accuracy
                proposals.append(token := (scores.index(max(scores)) + wrong) % VOCABULARY)
        return proposals

    def _check_capacity(self, plan):
        assert len(plan.segments) <= self.args.max_running_requests
        assert sum(len(s.tokens) for s in plan.segments) <= self.args.chunked_prefill_size
        for segment in plan.segments:
            end = segment.start + len(segment.tokens)
            assert segment.start < end <= self.args.context_length
            assert len(segment.pages) == 4 * -(-end // self.layout.page_size)
            assert len(segment.window_pages) == (len(segment.pages) if self.layout.window else 0)

    def _digest_before(self, segment):
        if segment.start == 0:
            return 0
        where = self.pages.locate(segment.pages, segment.start - 1, segment.start)
        return int(self.pages.entries[where][0, 1])

    def _write(self, segment, entries):
        span = segment.start, segment.start + len(entries)
        self.pages.entries[self.pages.locate(segment.pages, *span)] = entries
        if self.layout.window:
            where = self.window_pages.locate(segment.window_pages, *span)
            self.window_pages.entries[where] = entries

    def _read_context(self, segment, end):
        entries = self.pages.entries[self.pages.locate(segment.pages, 0, end)]
        tokens, digests = entries.T
        assert (extend(np.append(0, digests[:-1]), tokens) == digests).all()
        if self.layout.window:
            first = max(0, segment.start - self.layout.window + 1)
            where = self.window_pages.locate(segment.window_pages, first, end)
            assert (self.window_pages.entries[where] == entries[first:]).all()
        return int(digests[-1])

    def _run_states(self, runs):
        written = [slot for _, _, saves, _ in runs for _, slot in saves]
        assert NULL_SLOT not in written and len(written) == len(set(written))
        for source, before, saves, hashes in runs:
            assert self.states[source] == before
            assert source not in written or source in [slot for _, slot in saves]
            rows = [row for row, _ in saves]
            assert rows == sorted(set(rows))
            for row, slot in saves:
                self.states[slot] = hashes[row]

    def _pick(self, pick, token, digest, result):
        scores = logits(digest, token, self.predictability)
        for adjusted, penalty, shift in struct.iter_unpack("=iff", pick.adjustments):
            if adjusted < VOCABULARY:
                score = scores[adjusted]
                scores[adjusted] = (score / penalty if score > 0 else score * penalty) + shift
        chosen = pick.forced if pick.forced >= 0 else scores.index(max(scores))
        result.tokens.append(chosen)
        result.logprobs.append(np.nan if token == POISON else logprob(digest, chosen))


DEFAULTS = {
    "model_path": "simulated",
    "tokenizer_path": "simulated",
    "context_length": 100_000,
    "chunked_prefill_size": 512,
    "max_running_requests": 16,
    "disable_overlap_schedule": True,
    "mamba_radix_cache_strategy": "extra_buffer",
    "mamba_track_interval": 1024,
    "speculative_algorithm": "NONE",
    "speculative_num_draft_tokens": 16,
}
DENSE = CacheLayout(16, 2048)
HYBRID = CacheLayout(16, 2048, state_slots=64)
WINDOWED = CacheLayout(16, 2048, window=128, window_pages=100)


def simulated_context(**arguments):
    model = ModelConfig(folder="", architecture="", config={}, raw={})
    args = ServerArgs(**DEFAULTS | arguments)
    return Context(args=args, sources={}, platform=Platform(), model=model)


class Simulation(Driver):
    def __init__(self, layout=DENSE, model=None, **arguments):
        """`model` has further arguments for SimulatedRunner, and `arguments` for ServerArgs."""
        context = simulated_context(**arguments)
        self.runner = runner = SimulatedRunner(layout, context.args, **model or {})
        super().__init__(Scheduler(context, runner, clock=lambda: runner.now))

    def count_rows(self):
        return sum(len(segment.tokens) for plan in self.runner.plans for segment in plan.segments)

    def check(self, command, answer):
        """The answer is the model's own; an aborted one is the start of it."""
        limit, model = self.scheduler.max_total_tokens, self.runner.predictability
        tokens, values, reason = expected(command, limit, model)
        if answer.reason == "abort":
            count = len(answer.tokens)
            tokens, values, reason = tokens[:count], values[:count], "abort"
        assert (answer.tokens, answer.reason) == (tokens, reason), (command, answer)
        assert [entry.value for entry in answer.logprobs] == values
        if command.score_from and reason in ("stop", "length"):
            scores = map(logprob, list_digests(command.prompt), command.prompt[1:])
            scored = [entry.value for entry in answer.prompt_logprobs]
            assert scored == list(scores)[command.score_from - 1 :]


def text(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)
