"""Twelve-bit weights are the checkpoint's own, to the bit."""

import pytest
import torch

from samewise.ops import create_ops
from samewise.ops.base import OpsSettings
from samewise.ops.cpu.slim import SLIM
from samewise.ops.cpu.vectors import HAS_BF16_DOT
from samewise.ops.weights import Weight

pytestmark = pytest.mark.skipif(not HAS_BF16_DOT, reason="other CPUs keep plain weights")


@pytest.fixture
def ops():
    return create_ops("cpu", OpsSettings(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 2))


def awkward_weights(columns, depth):
    """Columns of very different sizes, an empty one, and weights far below their neighbours."""
    generator = torch.Generator().manual_seed(depth)
    weights = torch.randn(columns, depth, generator=generator)
    weights *= 2.0 ** torch.randint(-30, 30, (columns, 1), generator=generator)
    weights[5] = 0
    for at, factor in enumerate((0, 2**-14, 2**-16, -(2**-17), 2**-40, -(2**-70))):
        weights[at * 21, -1 - at * 3] *= factor
        weights[at * 21, at] *= factor
    return weights.bfloat16()


@pytest.mark.parametrize("depth", [512, 4099])
def test_lookups_and_products_give_back_every_weight(ops, depth):
    weights = awkward_weights(130, depth)
    matrix = ops.pack(Weight(weights))
    assert matrix.format is SLIM
    assert matrix.panels.numel() < 0.8 * 192 * depth * 2
    assert torch.equal(ops.embed(torch.arange(130, dtype=torch.int32), matrix), weights.float())
    for rows in (1, 7, 140):
        channels = torch.cat([torch.arange(rows), depth - 1 - torch.arange(rows)])
        for some in channels.split(rows):
            assert torch.equal(ops.linear(torch.eye(depth)[some], matrix), weights.T[some].float())


def test_corrected_rows_have_the_same_bits_in_any_batch(ops):
    matrix, x = ops.pack(Weight(awkward_weights(130, 3000))), torch.randn(150, 3000)
    together = ops.linear(x, matrix)
    for rows in (1, 5, 8, 16, 40):
        assert torch.equal(ops.linear(x[-rows:], matrix), together[-rows:])


def test_pruned_weights_stay_plain_and_leave_their_neighbours_whole(ops):
    dense = awkward_weights(130, 512)
    pruned = dense * (torch.arange(512) % 2)
    matrices = [ops.pack(Weight(weights)) for weights in (dense, pruned, dense)]
    assert [matrix.format is SLIM for matrix in matrices] == [True, False, True]
    for matrix, weights in zip(matrices, (dense, pruned, dense), strict=True):
        assert torch.equal(ops.linear(torch.eye(512), matrix), weights.T.float())
