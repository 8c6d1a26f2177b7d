"""The expert product."""

import dataclasses

import pytest
import torch

from samewise.contracts.schemes import find_scheme
from samewise.ops import create_ops
from samewise.ops.encoding import quantize
from samewise.ops.specs import Activation
from samewise.ops.weights import Weight
from tests.ops.oracle import random

EXPERTS, TOP_K, HIDDEN, WIDTH = 5, 3, 70, 38
BLOCKED_SIZES = 96, 32  # hidden size and width in whole blocks of a low-precision scheme
SILU = Activation("silu", gated=True)


class Layer:
    def __init__(self, ops, activation=SILU, affine=False, scheme=None, unread=None):
        hidden, width = (HIDDEN, WIDTH) if scheme is None else BLOCKED_SIZES

        def pack(columns, depth, **activation):
            values = random(EXPERTS, columns, depth) * depth**-0.5
            if unread is not None:
                values[unread] = torch.nan
            weight = Weight(values) if scheme is None else quantize(values, find_scheme(scheme))
            bias, scale = random(2, EXPERTS, columns) if affine else (None, None)
            return ops.pack(weight, bias, scale, **activation)

        self.ops = ops
        self.up = pack(width * (1 + activation.gated), hidden, activation=activation)
        self.down = pack(hidden, width)

    def __call__(self, x, chosen, weights, residual=None, live=None):
        device, live = self.ops.settings.device, live or len(x)
        rows = torch.tensor([live], dtype=torch.int32, device=device)
        x, *rest = (
            part if part is None else part.to(device) for part in (x, chosen, weights, residual)
        )
        program = self.ops.record(
            lambda: self.ops.experts(x, self.up, self.down, *rest), rows, "body"
        )
        return program.run()[:live].cpu().clone()


def inputs(rows, hidden=HIDDEN):
    """Expert 0 is popular, and no row chooses the last."""
    ranking = random(rows, EXPERTS - 1) + torch.eye(EXPERTS - 1)[0] * 3
    return random(rows, hidden), ranking.topk(TOP_K).indices.int(), random(rows, TOP_K)


def reference_for(backend):
    return create_ops(
        "reference", dataclasses.replace(backend.settings, device=torch.device("cpu"))
    )


@pytest.mark.parametrize(
    ("activation", "affine"),
    [
        (SILU, False),
        (Activation("relu2"), False),
        (Activation("gelu_tanh", gated=True), True),
        (Activation("swiglu_oai", gated=True, limit=0.8), True),
    ],
    ids=lambda value: getattr(value, "function", value),
)
def test_equals_the_reference(backend, activation, affine):
    arguments = *inputs(9), random(9, HIDDEN).flip(0) if affine else None
    expected = Layer(reference_for(backend), activation, affine)(*arguments)
    result = Layer(backend, activation, affine, unread=EXPERTS - 1)(*arguments)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scheme", [None, "int4", "mxfp4"])
def test_a_row_has_the_same_bits_however_many_rows_share_its_experts(backend, scheme):
    layer = Layer(backend, scheme=scheme)
    arguments = inputs(150, BLOCKED_SIZES[0] if scheme else HIDDEN)  # several blocks for expert 0
    together = layer(*arguments)
    expected = Layer(reference_for(backend), scheme=scheme)(*arguments)
    assert (together - expected).norm() < (1e-2 if scheme else 1e-5) * expected.norm()
    for rows in (slice(0, 1), slice(143, 150)):
        assert torch.equal(layer(*(part[rows] for part in arguments)), together[rows])


def test_padding_rows_do_not_count(backend):
    layer, (x, chosen, weights) = Layer(backend), inputs(8)
    expected = layer(x[:3], chosen[:3], weights[:3])
    x[3:], chosen[3:] = torch.nan, 2**30
    assert torch.equal(layer(x, chosen, weights, live=3), expected)
