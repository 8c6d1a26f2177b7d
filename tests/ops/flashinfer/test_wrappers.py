"""FlashInfer's attention: the library itself on a GPU, and its documented behaviour elsewhere."""

from dataclasses import replace

import pytest
import torch

from samewise.contracts.cache import TokenCache
from samewise.ops import create_ops
from samewise.ops.base import OpsSettings
from samewise.ops.specs import Attention
from tests.ops.paged import Sequences

flashinfer = pytest.importorskip("flashinfer")

ON_GPU = torch.cuda.is_available()
LATENT = TokenCache(1, 576, 512, value_in_key=True), Attention(4, 0.05)
CASES = {
    "grouped": (TokenCache(2, 64, 64), Attention(6, 0.1)),
    "block": (TokenCache(2, 64, 64), Attention(4, 0.1, causal=False)),
    "window": (TokenCache(1, 64, 64, window=9), Attention(2, 0.1, window=9, soft_cap=1.5)),
    "fp8": (TokenCache(1, 128, 128), Attention(2, 0.1)),
    "latent": LATENT,
}
LENGTHS = [48, 7, 21]
STEPS = [[(0, 40, 48), (1, 0, 7), (2, 20, 21)], [(2, 15, 16)], [(0, 32, 33), (2, 17, 20)]]


@pytest.fixture
def ops(monkeypatch):
    if not ON_GPU:
        from tests.ops.flashinfer.documented import Latent, Paged

        monkeypatch.setattr(flashinfer, "BatchPrefillWithPagedKVCacheWrapper", Paged)
        monkeypatch.setattr(flashinfer.mla, "BatchMLAPagedAttentionWrapper", Latent)
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
    settings = OpsSettings(torch.device(device), dtype, dtype, deterministic=False, graphs=False)
    return create_ops("flashinfer", settings)


@pytest.mark.parametrize("case", CASES)
def test_equals_the_reference(ops, case):
    if case == "fp8":
        ops = type(ops)(replace(ops.settings, kv_dtype=torch.float8_e4m3fn))
    sequences = Sequences(ops, *CASES[case], LENGTHS)
    for step in STEPS:
        sequences.assert_right(step, capacity=32)
    assert len(ops._shared) == 1


@pytest.mark.parametrize("case", ["grouped", "latent"])
def test_a_graph_is_planned_once_a_step_in_fixed_buffers(ops, case, monkeypatch):
    ops = type(ops)(replace(ops.settings, graphs=True))
    monkeypatch.setattr(ops, "is_graphed", lambda batch: True)
    sequences = Sequences(ops, *CASES[case], LENGTHS)
    (batch, host), q = sequences.batch(STEPS[0], 16), sequences.queries(STEPS[0], 16)
    host.sequences.zero_()
    ops.begin_step(batch, host)

    def two_layers():
        return [ops.attention(q, sequences.caches[ops], batch, sequences.spec) for _ in range(2)]

    run = ops.record(two_layers, batch.rows, "body").run if ON_GPU else two_layers
    run()
    for step in STEPS:
        q.copy_(sequences.queries(step, 16))
        ops.begin_step(batch, sequences.batch(step, 16)[1])
        wanted = torch.cat(sequences.attend(step, ops=sequences.reference))
        for got in run():
            torch.testing.assert_close(got[: len(wanted)].float(), wanted, rtol=0.02, atol=0.02)
    (wrapper,) = ops._planners[batch].values()
    assert ON_GPU or wrapper.library.plans == 1 + len(STEPS)


@pytest.mark.parametrize(("sm", "chunks"), [(90, 0), (99, 0), (100, 2)])
def test_a_latent_prefix_is_chunked_from_sm_100(ops, sm, chunks, monkeypatch):
    from samewise.ops.flashinfer import backend, wrappers
    from samewise.ops.triton.launch import Gpu

    monkeypatch.setattr(backend, "gpu", lambda: Gpu(sm, 132))
    monkeypatch.setattr(wrappers, "CHUNK_PAGES", 1)
    Sequences(ops, *LATENT, LENGTHS).assert_right(STEPS[0], capacity=32)
    (wrapper,) = ops._shared.values()
    assert len(getattr(wrapper, "_chunks", [])) == chunks


def test_triton_serves_what_flashinfer_cannot(ops):
    spec = Attention(2, 0.1, window=3, causal=False)
    Sequences(ops, TokenCache(1, 64, 64, window=3), spec, [20]).assert_right([(0, 12, 20)])
    assert not ops._shared
