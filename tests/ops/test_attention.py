"""Rotation, the paged cache and attention. Unused slots hold NaN throughout."""

from dataclasses import replace

import pytest
import torch

from samewise.contracts.cache import TokenCache
from samewise.ops.specs import Attention, Norm
from tests.ops.oracle import activation, assert_like_reference, random, variant
from tests.ops.paged import Sequences

FP8 = torch.float8_e4m3fn
CASES = {
    "grouped": (TokenCache(2, 24, 24), Attention(6, 0.3), None),
    "odd": (TokenCache(1, 13, 7), Attention(1, 0.3), None),
    "wide": (TokenCache(1, 192, 128), Attention(7, 0.07), None),
    "window": (TokenCache(1, 16, 16, 21), Attention(2, 0.3, 21, soft_cap=2.0), None),
    "sinks": (TokenCache(1, 16, 16, 270), Attention(2, 0.3, 270, sinks=random(2) * 4), None),
    "fp8": (TokenCache(2, 64, 64), Attention(4, 0.1), FP8),
    "latent": (TokenCache(1, 52, 40, value_in_key=True), Attention(3, 0.2), None),
}


def sequences_for(ops, case, lengths, **page_size):
    declared, spec, kv_dtype = CASES[case]
    if spec.sinks is not None:
        spec = replace(spec, sinks=spec.sinks.to(ops.settings.device))
    ops = variant(ops, kv_dtype=kv_dtype or ops.settings.dtype)
    return Sequences(ops, declared, spec, lengths, **page_size)


@pytest.mark.parametrize("case", CASES)
def test_prefill_decode_and_verify_give_the_same_bits(typed_backend, case):
    length, rows = (40, 37) if typed_backend.interpreted else (790, 600)
    sequences = sequences_for(typed_backend, case, [length, 19, 1])
    start = length - rows
    _, prompt, _ = sequences.assert_right([(1, 12, 19), (0, start, length), (2, 0, 1)])
    cuts = [(0, 1), (rows - 5, 5), (65, 3), (66, 1), (300, 131)]
    for first, count in cuts[:2] if typed_backend.interpreted else cuts:
        (some,) = sequences.attend([(0, start + first, start + first + count)], count + 3)
        assert torch.equal(some, prompt[first : first + count])


@pytest.mark.parametrize("case", ["odd", "sinks", "fp8", "latent"])
def test_bits_depend_on_neither_page_size_nor_threads(typed_backend, case):
    if typed_backend.interpreted:
        pytest.skip("too slow in the interpreter")
    step = [(0, 597, 601), (1, 0, 70)]
    wanted = torch.cat(sequences_for(typed_backend, case, [601, 70]).attend(step))
    sizes = (1, 7, 48) if typed_backend.name == "cpu" else (32, 64)
    for threads, page_size in zip((1, 5, 2), sizes, strict=False):
        ops = variant(typed_backend, threads=threads)
        sequences = sequences_for(ops, case, [601, 70], page_size=page_size)
        assert torch.equal(torch.cat(sequences.attend(step)), wanted)


@pytest.mark.parametrize("window", [None, 5])
def test_a_block_that_sees_ahead(typed_backend, window):
    spec = Attention(2, 0.3, window, causal=False)
    sequences = Sequences(typed_backend, TokenCache(1, 16, 16, window), spec, [270, 30])
    sequences.assert_right([(1, 0, 30), (0, 250, 261)])


@pytest.mark.parametrize(("turned", "normed"), [(20, False), (6, True), (0, True)])
def test_queries_and_keys_are_normalized_and_rotated(backend, turned, normed):
    declared, spec, device = TokenCache(2, 40, 40), Attention(4, 0.2), backend.settings.device
    batch, host = Sequences(backend, declared, spec, [19]).batch([(0, 0, 19)])
    q, k, v = activation(backend, random(19, 320)).split([160, 80, 80], dim=1)
    angles = random(19, 2 * turned).to(device) / 2 if turned else None
    norms = [Norm(weight, 40, 1e-6) for weight in random(2, 40).to(device)] if normed else []

    def compute(ops):
        cache = ops.new_cache(declared, 3, 16)
        ops.begin_step(batch, host)
        rotated = ops.rotate_and_cache(q, k, v, angles, cache, batch, *norms)
        return torch.cat([rotated, ops.attention(rotated, cache, batch, spec)], dim=1)

    assert_like_reference(backend, compute)


def test_an_fp8_cache_rounds_to_even_and_saturates(backend):
    ops, declared, spec = variant(backend, kv_dtype=FP8), TokenCache(1, 16, 512), Attention(1, 1.0)
    batch, host = Sequences(ops, declared, spec, [1]).batch([(0, 0, 1)])
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    sizes = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([1e-9, 465, 1e30])])
    values, key = torch.cat([sizes, -sizes])[None], activation(ops, random(1, 16))
    cache = ops.new_cache(declared, 2, 16)
    ops.begin_step(batch, host)
    ops.rotate_and_cache(None, key, values.to(key.device), None, cache, batch)
    wanted = values.clamp(-448, 448).to(FP8).float()
    torch.testing.assert_close(
        ops.attention(key, cache, batch, spec).cpu(), wanted, rtol=1e-6, atol=0
    )
