"""Low-precision products and lookups."""

import pytest
import torch
from msgspec.structs import replace

from samewise.contracts.schemes import SCHEMES, Scheme
from samewise.ops import create_ops
from samewise.ops.encoding import decode, quantize
from samewise.ops.specs import Activation
from samewise.ops.weights import Weight
from tests.ops.oracle import activation, random, variant

W8A8 = replace(SCHEMES["int8"], name="w8a8_int8", max_rotation=1)
PUBLISHED = [
    W8A8,
    replace(SCHEMES["fp8"], name="w8a8_fp8", weight_block=0),
    replace(SCHEMES["fp8"], name="fp8_share", weight_block=64, activation_block=64),
    Scheme(name="w4a16", weight_format="int4", weight_block=128),
    Scheme(name="w4a16_rows", weight_format="int4", weight_block=0),
]
each_scheme = pytest.mark.parametrize(
    "scheme",
    [*SCHEMES.values(), *(pytest.param(each, marks=pytest.mark.slow) for each in PUBLISHED)],
    ids=lambda scheme: scheme.name,
)


def uneven(*shape):
    """Values of many magnitudes, so that a wrong scale or a subnormal code shows."""
    sizes = random(shape[-1] + 1)[1:].mul(2).round().exp2() * random(shape[-2], 1).round().exp2()
    return (random(*shape) * sizes / 16).bfloat16().half().float()


def assert_like_reference(ops, compute):
    """Only a GPU, which unpacks weights to the model's dtype, may round more than float32 does."""
    got, wanted = compute(ops).float(), compute(create_ops("reference", ops.settings))
    dtype = torch.float32 if ops.name == "cpu" else ops.settings.dtype
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5) * wanted.abs().amax(1, keepdim=True)
    assert ((got - wanted).abs() <= tolerance).all()


def depths(scheme):
    return [depth for depth in (1024, 576, 96, 72, 75) if depth % scheme.channel_multiple == 0]


@each_scheme
def test_products_and_lookups_equal_the_reference(typed_backend, scheme):
    tokens = torch.tensor(
        [2, 3, 40, 72, 73], dtype=torch.int32, device=typed_backend.settings.device
    )
    for depth in depths(scheme):
        weight, x = quantize(uneven(70, depth), scheme), uneven(7, depth + 16)
        x[:, :8] = x[:, -8:] = torch.nan
        x[3] = 0
        x = activation(typed_backend, x)[:, 8:-8]
        for compute in (
            lambda ops, w=weight, x=x: ops.linear(x, ops.pack(w), float32=True),
            lambda ops, w=weight: ops.embed(tokens, ops.pack(w), 2.0, first=3),
        ):
            assert_like_reference(typed_backend, compute)


@each_scheme
def test_gates_epilogues_and_stacks(typed_backend, scheme):
    x, residual = (activation(typed_backend, random(5, width)) for width in (256, 75))
    gated, stack = quantize(random(150, 256) / 16, scheme), quantize(random(2, 70, 128), scheme)
    epilogue = *random(2, 150), Activation("silu", gated=True)
    assert_like_reference(
        typed_backend, lambda ops: ops.linear(x, ops.pack(gated, *epilogue), residual)
    )
    assert_like_reference(typed_backend, lambda ops: ops.linear_per_head(x, ops.pack(stack)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about the NaN
@each_scheme
def test_a_rows_bits_depend_on_that_row_alone(typed_backend, scheme):
    x = activation(typed_backend, uneven(23 if typed_backend.interpreted else 301, 256))
    x[20, 100] = torch.nan
    matrix = typed_backend.pack(quantize(uneven(100, 256), scheme))
    together = typed_backend.linear(x, matrix, float32=True)
    assert together.isnan().all(1).nonzero().tolist() == [[20]]
    for count in (1, 5) if typed_backend.interpreted else range(1, 9):
        ops, rows = variant(typed_backend, threads=1 + count % 3), slice(count, 2 * count)
        assert torch.equal(ops.linear(x[rows], matrix, float32=True), together[rows])


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_weights_stay_compressed(backend, scheme):
    matrix = backend.pack(quantize(random(128, 576), scheme))
    parts = (
        [matrix.panels] if backend.name == "cpu" else [matrix.weight.values, matrix.weight.scales]
    )
    assert 0 <= sum(part.nbytes for part in parts) / 128 - scheme.row_bytes(576) <= 4


def test_extreme_integer_codes_do_not_saturate(backend):
    codes = torch.tensor([[-128], [127], [-127]], dtype=torch.int8).repeat(1, 512)
    weight, x = (
        Weight(codes, torch.ones(3, 1), W8A8),
        torch.tensor([[127.0], [-127.0]]).repeat(1, 512),
    )
    found = backend.linear(activation(backend, x), backend.pack(weight))
    assert torch.equal(found.cpu(), x @ decode(weight).T)
