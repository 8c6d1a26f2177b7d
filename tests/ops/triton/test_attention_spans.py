"""Contexts long enough to be cut into spans, which run in one program or apart."""

from dataclasses import replace

import pytest
import torch

from samewise.contracts.cache import TokenCache
from samewise.ops import create_ops
from samewise.ops.specs import Attention
from tests.ops.paged import Sequences

ON_GPU = torch.cuda.is_available()
FP8 = torch.float8_e4m3fn
CASES = {
    "grouped": (TokenCache(2, 24, 24), Attention(6, 0.3), None),
    "window": (TokenCache(1, 16, 16, 250), Attention(2, 0.3, 250, soft_cap=2.0), None),
    "sinks": (TokenCache(1, 16, 16), Attention(2, 0.3, sinks=torch.tensor([4.0, -1.0])), None),
    "latent_fp8": (TokenCache(1, 52, 40, value_in_key=True), Attention(3, 0.2), FP8),
}
if ON_GPU:
    CASES |= {
        "64": (TokenCache(8, 64, 64), Attention(32, 0.125), None),
        "128": (TokenCache(8, 128, 128), Attention(32, 0.09), None),
        "128_fp8": (TokenCache(4, 128, 128), Attention(28, 0.09), FP8),
        "256": (TokenCache(2, 256, 256, 512), Attention(8, 0.06, 512, soft_cap=50.0), None),
        "512": (TokenCache(2, 512, 512), Attention(16, 0.04), None),
        "latent": (TokenCache(1, 576, 512, value_in_key=True), Attention(16, 0.04), None),
    }
LENGTH, ROWS = (3000, 1500) if ON_GPU else (400, 20)


@pytest.fixture(params=CASES)
def sequences(request, settings):
    declared, spec, kv_dtype = CASES[request.param]
    ops = create_ops("triton", replace(settings, kv_dtype=kv_dtype or settings.dtype))
    if spec.sinks is not None:
        spec = replace(spec, sinks=spec.sinks.to(settings.device))
    return Sequences(ops, declared, spec, [LENGTH, 70, 200])


def test_spans_give_the_same_bits_together_and_apart(sequences, monkeypatch):
    from samewise.ops.triton.attention_plan import Plan

    start, apart, decide = LENGTH - ROWS, [], Plan._run_apart
    monkeypatch.setattr(Plan, "_run_apart", lambda *arguments: False)
    _, prompt, _ = sequences.assert_right([(1, 60, 70), (0, start, LENGTH), (2, 199, 200)])

    monkeypatch.setattr(Plan, "_run_apart", lambda *a: apart.append(decide(*a)) or apart[-1])
    for first, rows, capacity in ((0, 1, 1), (ROWS - 1, 1, 4), (2, 5, 8), (ROWS - 19, 18, 48)):
        (some,) = sequences.attend([(0, start + first, start + first + rows)], capacity)
        assert torch.equal(some, prompt[first : first + rows])
    assert apart[0].all() and apart[1].all()
