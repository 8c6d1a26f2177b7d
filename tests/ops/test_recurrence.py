"""The ops with a state: equal to the reference, and the same bits wherever a sequence is cut."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from samewise.ops.batch import StateSpans
from samewise.ops.reference import recurrence as reference
from samewise.ops.specs import Decay
from tests.ops.oracle import random

ROWS = 24
SLOTS = 8


@dataclass
class Layer:
    shape: tuple[int, ...]
    channels: int
    call: Callable  # (ops, input, states, spans)


def slow_decay(heads, device, limits=(0.0, float("inf"))):
    """Slow enough that a wrong state still shows many rows later."""
    rate, bias = -torch.linspace(0.02, 0.5, heads), torch.linspace(-5, 0, heads)
    return Decay(rate.to(device), bias.to(device), limits)


def convolution(channels, width, function, biased):
    def make(device):
        weight = random(width, channels).to(device)
        bias = random(channels).to(device) if biased else None

        def call(ops, x, states, spans):
            return ops.short_conv(x[:, 3:], weight, bias, function, states, spans)

        return Layer((width - 1, channels), channels + 3, call)

    return make


def gated_delta(groups, heads, key_size, value_size):
    def make(device):
        decay = slow_decay(heads, device)
        sizes = [groups * key_size, groups * key_size, heads * value_size, heads, heads]

        def call(ops, x, states, spans):
            return ops.gated_delta(*x.split(sizes, dim=1), decay, states, spans)

        return Layer((heads, key_size, value_size), sum(sizes), call)

    return make


def mamba2(groups, heads, state_size, head_size):
    def make(device):
        decay, skip = slow_decay(heads, device, (0.005, 0.7)), random(heads).to(device)
        sizes = [heads * head_size, groups * state_size, groups * state_size, heads]

        def call(ops, x, states, spans):
            return ops.mamba2(*x.split(sizes, dim=1), skip, decay, states, spans)

        return Layer((heads, state_size, head_size), sum(sizes), call)

    return make


LAYERS = {
    "conv": convolution(277, 4, "silu", True),
    "plain_conv": convolution(16, 3, "identity", False),
    "delta": gated_delta(1, 2, 37, 6),
    "mamba": mamba2(2, 4, 5, 3),
    "wide_delta": gated_delta(2, 4, 128, 77),
    "wide_mamba": mamba2(1, 3, 128, 64),
}


class Runner:
    """One recorded program, replayed with different spans as the executor does."""

    def __init__(self, ops, name):
        self.device = ops.settings.device
        self.layer = LAYERS[name](self.device)
        self.x = torch.zeros(ROWS, self.layer.channels, device=self.device)
        self.states = torch.zeros(SLOTS, *self.layer.shape, device=self.device)
        self.spans = StateSpans(*map(self.integers, (1, 5, 5, 5, ROWS)))
        rows = self.integers(1) + ROWS
        self.program = ops.record(
            lambda: self.layer.call(ops, self.x, self.states, self.spans), rows, "body"
        )

    def integers(self, count):
        return torch.zeros(count, dtype=torch.int32, device=self.device)

    def run(self, *sequences, gap=0):
        """Each sequence is (rows, source slot, {row: slot}). Returns each one's output."""
        self.x.fill_(torch.nan)
        self.spans.saves.zero_()
        self.spans.sequences.fill_(len(sequences))
        start, places = gap, []
        for index, (rows, source, saves) in enumerate(sequences):
            places.append(slice(start, start + len(rows)))
            self.x[places[-1]] = rows
            self.spans.starts[index], self.spans.counts[index] = start, len(rows)
            self.spans.sources[index] = source
            for row, slot in saves.items():
                self.spans.saves[start + row] = slot
            start += len(rows) + gap
        out = self.program.run()
        return [out[place].clone() for place in places]


@pytest.fixture(params=LAYERS)
def runner(request, backend):
    if request.param.startswith("wide") and backend.interpreted:
        pytest.skip("too slow for Triton's interpreter")
    return Runner(backend, request.param)


def test_equals_the_reference(runner):
    x = random(ROWS, runner.layer.channels)
    expected_states = torch.zeros_like(runner.states)
    for step in (
        [(x[:19], 0, {18: 1}), (x[19:21], 0, {1: 2})],
        [(x[21:22], 2, {0: 2}), (x[:0], 0, {}), (x[22:], 1, {})],
    ):
        outputs = runner.run(*step, gap=1)
        expected = runner.layer.call(reference, runner.x, expected_states, runner.spans)
        for start, output in zip(runner.spans.starts.tolist(), outputs, strict=False):
            wanted = expected[start : start + len(output)]
            torch.testing.assert_close(output, wanted, rtol=1e-4, atol=2e-5)
    assert not runner.states[[0, *range(3, SLOTS)]].any()


def test_bits_do_not_depend_on_cuts_or_companions(runner):
    x, other = random(10, runner.layer.channels), random(2, runner.layer.channels)
    (whole,) = runner.run((x, 0, {9: 1}))
    pieces = [
        runner.run((other, 0, {1: 3}), (piece, source, {len(piece) - 1: 2}))[1]
        for piece, source in zip(x.split([1, 2, 6, 1]), [0, 2, 2, 2], strict=True)
    ]
    assert torch.equal(torch.cat(pieces), whole)
    assert torch.equal(runner.states[1], runner.states[2])


def test_every_snapshot_resumes_exactly(runner):
    x = random(8, runner.layer.channels)
    (whole,) = runner.run((x, 0, {1: 1}))
    # The source is overwritten first, while later saves still need what it held.
    runner.run((x[2:7], 1, {0: 1, 1: 2, 4: 3}))
    resumed = runner.run((x[3:4], 1, {}), (x[4:6], 2, {}), (x[7:], 3, {}))
    assert torch.equal(torch.cat(resumed), whole[[3, 4, 5, 7]])


def test_verifying_leaves_the_state_and_a_commit_advances_it(runner):
    x, rejected = random(6, runner.layer.channels), random(2, runner.layer.channels)
    (whole,) = runner.run((x, 0, {2: 1, 4: 2}))
    before = runner.states.clone()
    (verified,) = runner.run((torch.cat([x[3:5], rejected]), 1, {}))
    assert torch.equal(verified[:2], whole[3:5])
    assert torch.equal(runner.states, before)

    runner.spans.counts[0], runner.spans.saves[1] = 2, 1
    runner.program.run()
    assert torch.equal(runner.states[1], runner.states[2])
