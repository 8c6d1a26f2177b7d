"""Recording and replay."""

import gc

import pytest
import torch

from samewise.ops.base import OpsSettings
from samewise.ops.cpu import CpuOps
from samewise.ops.weights import Weight
from tests.ops.oracle import random


@pytest.fixture
def ops():
    return CpuOps(OpsSettings(torch.device("cpu"), torch.float32, torch.float32, threads=2))


def live(rows):
    return torch.tensor([rows], dtype=torch.int32)


def test_a_replay_reads_its_inputs_and_row_count_afresh(ops):
    x, rows, matrix = torch.zeros(300, 40), live(0), ops.pack(Weight(random(130, 40)))

    def forward():
        y = ops.linear(x, matrix)
        return ops.linear(ops.add(y[:, :40], y[:, 50:90]), matrix, y)

    program = ops.record(forward, rows, "body")
    for count in (300, 1, 17):
        x[:count], rows[0] = random(count, 40), count
        assert torch.equal(program.run()[:count], forward()[:count])


def test_rows_past_the_live_ones_are_left_alone(ops):
    x = random(8, 5)
    program = ops.record(lambda: ops.add(x, x), live(3), "body")
    program.run().fill_(7)
    assert program.run()[3:].eq(7).all() and torch.equal(program.run()[:3], 2 * x[:3])


def test_results_reuse_memory_unless_a_view_of_them_is_kept(ops):
    x, addresses = torch.ones(4, 6), set()

    def forward():
        kept, y = ops.add(x, x)[:, 2:], x
        for _ in range(50):
            y = ops.add(y, x)
            addresses.add(y.data_ptr())
        return kept, y

    kept, y = ops.record(forward, live(4), "body").run()
    assert kept.eq(2).all() and y.eq(51).all()
    assert len(addresses) == 2


def test_programs_share_memory_within_a_pool_only(ops):
    x = torch.ones(4, 6)
    first, second, other = (
        ops.record(lambda: ops.add(x, x), live(4), pool).run() for pool in ("body", "body", "head")
    )
    assert first.data_ptr() == second.data_ptr() != other.data_ptr()


def test_a_program_keeps_its_inputs_alive(ops):
    inputs = [torch.ones(64, 1024)]
    program = ops.record(lambda: ops.add(inputs.pop(), None), live(64), "body")
    gc.collect()
    others = [torch.zeros(64, 1024) for _ in range(8)]
    assert program.run().eq(1).all() and not any(other.any() for other in others)


@pytest.mark.parametrize(
    "stray", [lambda y: y * 2, lambda y: y.zero_(), lambda y: y[:, :2].contiguous(), torch.sum]
)
def test_a_torch_op_that_replay_would_drop_is_rejected(ops, stray):
    x = torch.ones(4, 6)
    with pytest.raises(RuntimeError, match="would not run on replay"):
        ops.record(lambda: stray(ops.add(x, x)), live(4), "body")
    assert ops.add(x, x).eq(2).all()


def test_outside_runs_between_kernels_on_each_replay(ops):
    x, rows, seen = torch.ones(8, 6), live(8), []

    def double_width(part, out):
        seen.append(len(part))
        torch.cat([part, -part], dim=1, out=out)

    def forward():
        y = x
        for _ in range(3):
            y = ops.outside(double_width, ops.add(y, None, 2.0)[:, :3], 6)
        return ops.add(y, None, 0.5)

    program = ops.record(forward, rows, "body")
    for rows[0] in (8, 2):
        assert program.run()[:2].tolist() == [[4, 4, 4, -4, -4, -4]] * 2
    assert seen == [8, 8, 8, 2, 2, 2]


def test_a_tensor_that_a_kernel_would_misread_is_refused(ops):
    with pytest.raises(TypeError, match="bfloat16"):
        ops.add(torch.ones(2, 2).bfloat16(), None)
    with pytest.raises(ValueError, match="adjacent"):
        ops.add(torch.ones(2, 3).T, None)
    with pytest.raises(ValueError, match="depth 5"):
        ops.linear(torch.ones(2, 3), ops.pack(Weight(torch.ones(4, 5))))
