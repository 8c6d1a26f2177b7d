"""Choosing experts."""

import dataclasses

import pytest
import torch

from samewise.ops.reference.routing import route
from samewise.ops.specs import Routing

BIAS = torch.linspace(-0.3, 0.2, 24)[torch.randperm(24, generator=torch.Generator().manual_seed(0))]
ROUTINGS = {
    "softmax": (37, Routing(3)),
    "unnormalized": (5, Routing(5, normalize=False, scale=1.5)),
    "biased": (24, Routing(4, "sigmoid", scale=2.5, bias=BIAS)),
    "best_in_group": (24, Routing(3, normalize=False, groups=4, top_groups=2)),
    "two_best_in_group": (
        24,
        Routing(6, "sigmoid", bias=BIAS, groups=3, top_groups=2, group_top=2),
    ),
}


@pytest.fixture(params=ROUTINGS)
def case(request):
    experts, routing = ROUTINGS[request.param]
    return torch.randn(6, experts, generator=torch.Generator().manual_seed(1)), routing


def run(ops, logits, routing):
    device = ops.settings.device
    if routing.bias is not None:
        routing = dataclasses.replace(routing, bias=routing.bias.to(device))
    rows = torch.tensor([len(logits)], dtype=torch.int32, device=device)
    logits = torch.cat([logits, logits], dim=1).to(device)[:, : logits.shape[1]]
    program = ops.record(lambda: ops.route(logits, routing), rows, "body")
    return [part.cpu().clone() for part in program.run()]


def test_equals_the_reference_with_ties_to_the_lower_index(backend, case):
    logits, routing = case
    logits[0], logits[1] = 0, logits[1].round()
    chosen, weights = run(backend, logits, routing)
    expected_chosen, expected_weights = route(logits, routing)
    assert torch.equal(chosen, expected_chosen)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_broken_row_chooses_real_experts_and_harms_no_other(backend, case):
    logits, routing = case
    alone = run(backend, logits[3:4], routing)
    logits[0], logits[1], logits[2, 1] = torch.nan, -torch.inf, torch.inf
    chosen, weights = run(backend, logits[:4], routing)
    for row in chosen.tolist():
        assert len(set(row) & set(range(logits.shape[1]))) == routing.top_k
    assert weights[0].isnan().all()
    assert torch.equal(chosen[3:], alone[0])
    assert torch.equal(weights[3:], alone[1])
