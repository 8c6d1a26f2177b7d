"""Ops that map each row to a row."""

import pytest
import torch

from samewise.ops.specs import Norm
from tests.ops.oracle import activation, assert_like_reference, random


@pytest.fixture
def x(typed_backend):
    return activation(typed_backend, random(7, 75))[:, 2:72]


@pytest.fixture
def y(typed_backend):
    return activation(typed_backend, random(7, 70) * 4)


@pytest.mark.parametrize(("group", "weights"), [(70, 70), (10, 10), (35, 70)])
def test_norm(typed_backend, x, y, group, weights):
    norm = Norm(random(weights).to(x.device), group, 1e-2)
    together = assert_like_reference(typed_backend, lambda ops: ops.norm(x, norm))
    assert torch.equal(typed_backend.norm(x[5:6], norm), together[5:6])
    assert_like_reference(typed_backend, lambda ops: ops.norm(x, norm, y))


@pytest.mark.parametrize("function", ["identity", "silu", "sigmoid", "gelu_tanh"])
def test_gate(typed_backend, x, y, function):
    y[0, :2] = torch.tensor([200, -200])
    assert_like_reference(typed_backend, lambda ops: ops.gate(x, y, function))
    assert_like_reference(typed_backend, lambda ops: ops.gate(x, y[:, 3:4], function))


def test_add(typed_backend, x, y):
    assert_like_reference(typed_backend, lambda ops: ops.add(x, y, 0.3))
    assert_like_reference(typed_backend, lambda ops: ops.add(x, None, 0.3))


@pytest.mark.parametrize("heads", [1, 2])
def test_concat(typed_backend, x, y, heads):
    assert_like_reference(typed_backend, lambda ops: ops.concat([x, y[:, :6], y], heads))


def test_angles_stay_exact_at_far_positions(backend):
    device = backend.settings.device
    positions = torch.tensor([0, 1, 4095, 1_000_003], dtype=torch.int32, device=device)
    frequencies = torch.logspace(0, -4, 19, device=device)
    assert_like_reference(backend, lambda ops: ops.angles(positions, frequencies, 1.2))
