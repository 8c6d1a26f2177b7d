"""The sampler: equal to the reference, and true to the intended distribution."""

import dataclasses
import math

import pytest
import torch

from samewise.ops.batch import SamplingBatch
from samewise.ops.reference import sampling as reference

# Temperature, top-k, top-p and min-p.
SAMPLERS = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (1e-5, 0, 1.0, 0.0),
    (2.0, 1, 1.0, 0.0),
    (0.8, 40, 0.95, 0.0),
    (3.0, 300, 1.0, 0.0),
    (2.0, 10**6, 1e-6, 0.0),
    (2.0, 0, 0.6, 0.0),
    (2.0, 0, 0.9, 0.3),
    (1.0, 0, 1.0, 1.0),
]


def picks_for(samplers, vocabulary, constrained=False):
    generator, rows = torch.Generator().manual_seed(2), len(samplers)
    each, words = torch.arange(rows).int(), -(-vocabulary // 32)
    temperature, top_k, top_p, min_p = torch.tensor(samplers).T.contiguous()
    adjusted = vocabulary // 2 * constrained
    tokens = torch.randperm(vocabulary, generator=generator)[:adjusted].repeat(rows).int()
    changes = (torch.rand(len(tokens), 2, generator=generator) + 0.5).view(torch.int32)
    return SamplingBatch(
        temperature, top_k.int(), top_p, min_p,
        noise_keys=torch.randint(2**63 - 1, (rows,), generator=generator),
        positions=each * 1000,
        forced=torch.full_like(each, -1),
        top_logprobs=each % 3 * 32,
        adjustment_starts=torch.arange(rows + 1).int() * adjusted,
        adjustments=torch.cat([tokens[:, None], changes], 1),
        mask_rows=torch.where((each % 2 == 1) & constrained, each // 2, -1),
        masks=torch.randint(-(2**31), 2**31, (rows, words), generator=generator).int(),
    )  # fmt: skip


def sample(ops, logits, picks):
    device = ops.settings.device
    picks = SamplingBatch(*(field.to(device) for field in vars(picks).values()))
    return reference.Sampled(*(part.cpu() for part in ops.sample(logits.to(device), picks)))


@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize(
    ("vocabulary", "spread", "ties"),
    [(21, 1.0, False), (1003, 3.0, True), (1003, 0.01, False), (250_001, 3.0, False)],
)
def test_equals_the_reference(backend, vocabulary, spread, ties, constrained):
    if backend.interpreted and (vocabulary > 2000 or spread < 1):
        pytest.skip("too slow in the interpreter")
    samplers = SAMPLERS * (1 if backend.interpreted or vocabulary > 2000 else 10)
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(len(samplers), vocabulary, generator=generator) * spread
    logits = logits.round() if ties else logits
    picks = picks_for(samplers, vocabulary, constrained)
    picks.forced[-1] = 17
    got, wanted = sample(backend, logits, picks), reference.sample(logits, picks)
    assert got.tokens.tolist() == wanted.tokens.tolist()
    torch.testing.assert_close(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
    asked = torch.arange(got.top_tokens.shape[1]) < picks.top_logprobs[:, None].clamp(
        max=vocabulary
    )
    assert torch.equal(got.top_tokens[asked], wanted.top_tokens[asked])
    torch.testing.assert_close(
        got.top_logprobs[asked], wanted.top_logprobs[asked], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("sampler", [SAMPLERS[0], SAMPLERS[4]])
def test_a_row_with_no_token_to_give_has_a_nan_logprob(backend, sampler):
    logits, picks = torch.zeros(5, 50), picks_for([sampler] * 5, 50)
    logits[0, 7], logits[1, 49], logits[2], logits[4, :49] = (
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
    )
    picks.mask_rows[3], picks.masks[0] = 0, 0
    got = sample(backend, logits, picks)
    assert got.logprobs[:4].isnan().all() and all(0 <= token < 50 for token in got.tokens)
    assert (got.tokens[4], got.logprobs[4]) == (49, 0)


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("sampler", "kept"),
    [
        ((1.0, 0, 1.0, 0.0), 40),
        ((2.0, 9, 1.0, 0.0), 9),
        ((0.5, 0, 0.9, 0.0), 6),
        ((1.0, 0, 1.0, 0.1), 12),
    ],
)
def test_frequencies_fit_the_distribution(backend, sampler, kept, across):
    if backend.interpreted:
        pytest.skip("too slow in the interpreter")
    draws, logits = 40_000, torch.arange(40) * -0.2
    picks = dataclasses.replace(
        picks_for([sampler] * draws, 40), top_logprobs=torch.zeros(draws).int()
    )
    if across == "seeds":
        picks.positions.zero_()
    else:
        picks.noise_keys.fill_(12345)
    counts = sample(backend, logits.repeat(draws, 1), picks).tokens.bincount()
    expected = draws * (logits[:kept] / sampler[0]).softmax(0)
    assert len(counts) == kept
    chi_square = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((kept - 1) / 2), chi_square / 2) > 1e-3
