"""Matrix products and the embedding lookup."""

import pytest
import torch

from samewise.ops.specs import Activation
from samewise.ops.weights import Weight
from tests.ops.oracle import activation, assert_like_reference, random, variant

ACTIVATIONS = [
    Activation(),
    Activation("sigmoid"),
    Activation("relu2"),
    Activation("soft_cap", limit=1.5),
    Activation("silu", gated=True),
    Activation("gelu_tanh", gated=True),
    Activation("swiglu_oai", gated=True, limit=0.8),
]


def weight(*shape):
    return Weight(random(*shape) / 8)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 1), (7, 65, 77), (13, 128, 32)])
def test_awkward_shapes_and_a_slice_of_columns(typed_backend, rows, columns, depth):
    x = activation(typed_backend, random(rows, depth + 5))
    x[:, :3] = x[:, -2:] = torch.nan
    result = assert_like_reference(
        typed_backend,
        lambda ops: ops.linear(x[:, 3:-2], ops.pack(weight(columns, depth)), None, True),
    )
    assert result.dtype == torch.float32


@pytest.mark.parametrize("function", ACTIVATIONS, ids=lambda each: each.function)
def test_epilogues(typed_backend, function):
    x = activation(typed_backend, random(5, 70))
    residual = activation(typed_backend, random(5, 75 if function.gated else 150))
    bias, scale = random(2, 150)

    def compute(ops):
        return ops.linear(x, ops.pack(weight(150, 70), bias, scale, function), residual)

    assert_like_reference(typed_backend, compute)


def test_each_head_has_its_own_matrix(typed_backend):
    x = activation(typed_backend, random(9, 3 * 21))
    assert_like_reference(
        typed_backend, lambda ops: ops.linear_per_head(x, ops.pack(weight(3, 70, 21)))
    )


def test_embedding_is_zero_outside_this_ranks_rows(typed_backend):
    tokens = torch.tensor(
        [9, 10, 75, 139, 140], dtype=torch.int32, device=typed_backend.settings.device
    )

    def compute(ops):
        return ops.embed(tokens, ops.pack(weight(130, 37), scale=random(130)), 2.0, first=10)

    assert assert_like_reference(typed_backend, compute).any(1).tolist() == [0, 1, 1, 1, 0]


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(typed_backend):
    x = activation(typed_backend, random(301, 200))
    matrix = typed_backend.pack(weight(140, 200), activation=Activation("silu", gated=True))
    together = typed_backend.linear(x, matrix)
    for threads, first, count in ((1, 0, 1), (2, 300, 1), (3, 5, 2), (2, 9, 7), (7, 130, 140)):
        rows = slice(first, first + count)
        assert torch.equal(
            variant(typed_backend, threads=threads).linear(x[rows], matrix), together[rows]
        )
