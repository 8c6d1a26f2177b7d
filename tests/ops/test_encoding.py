"""The formats, against their specifications."""

import pytest
import torch

from samewise.contracts.schemes import SCHEMES
from samewise.ops.encoding import decode, hadamard, quantize, round_activations
from samewise.ops.weights import Weight
from tests.ops.oracle import random


def spec_values(exponent_bits, mantissa_bits):
    """Each code's value, from the OCP Microscaling Formats specification."""
    bias, sizes = 2 ** (exponent_bits - 1) - 1, []
    for code in range(2 ** (exponent_bits + mantissa_bits)):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        significand = bool(exponent) + mantissa / 2**mantissa_bits
        sizes.append(significand * 2.0 ** (max(exponent, 1) - bias))
    return torch.tensor(sizes + [-size for size in sizes])


def sylvester(size):
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


def relative_error(found, wanted):
    return (found - wanted).norm() / wanted.norm()


def test_every_mx_code_decodes_as_specified():
    exponents = torch.tensor([[0, 1, 100, 126, 127, 128, 200, 240]], dtype=torch.uint8)
    scales = (2.0 ** (exponents.double() - 127)).float().repeat_interleave(32, 1)
    codes = torch.arange(256, dtype=torch.uint8)[None]
    found = decode(Weight(codes.view(torch.float8_e4m3fn), exponents, SCHEMES["mxfp8"]))
    is_nan = codes & 127 == 127
    assert found[is_nan].isnan().all()
    assert torch.equal(found[~is_nan], (spec_values(4, 3) * scales)[~is_nan])

    pairs = codes[:, ::2] ^ codes[:, ::2] >> 3
    nibbles = torch.tensor([part for pair in pairs[0].tolist() for part in divmod(pair, 16)[::-1]])
    assert len(nibbles.unique()) == 16
    found = decode(Weight(pairs, exponents, SCHEMES["mxfp4"]))
    assert torch.equal(found, spec_values(2, 1)[nibbles] * scales)


@pytest.mark.parametrize(("name", "bits"), [("mxfp8", (4, 3)), ("mxfp4", (2, 1))])
def test_mx_elements_are_the_nearest_under_a_scale_that_fills_the_range(name, bits):
    values = spec_values(*bits)
    values = values[values.abs() <= 448]
    matrix = random(40, 64) * random(40, 1).mul(8).exp()
    weight = quantize(matrix, SCHEMES[name])
    scales = (2.0 ** (weight.scales.float() - 127)).repeat_interleave(32, 1)
    least = (matrix[..., None] / scales[..., None] - values).abs().amin(-1)
    assert torch.equal((matrix / scales - decode(weight) / scales).abs(), least)
    peaks = (matrix / scales).abs().view(40, 2, 32).amax(-1) / values.max()
    assert (peaks > 0.5).all() and (peaks <= 7 / 6).all()


def test_e2m1_ties_go_to_even():
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -5.0]]).repeat(1, 4)
    assert decode(quantize(ties, SCHEMES["mxfp4"]))[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, -4]


@pytest.mark.parametrize("size", [1, 2, 64, 512])
def test_hadamard_is_sylvesters_matrix(size):
    x = random(3, 2, 3 * size).mul(100).round()
    assert torch.equal(hadamard(x, size), (x.view(3, 2, 3, size) @ sylvester(size)).flatten(2))


def test_integer_codes_stand_for_the_rotated_matrix():
    weight = quantize(random(5, 96), SCHEMES["int4"])
    codes = torch.stack([weight.values % 16, weight.values // 16], -1).view(5, 3, 32).float() - 8
    wanted = (codes * weight.scales.float()[..., None]) @ sylvester(32)
    torch.testing.assert_close(decode(weight), wanted.flatten(1))


@pytest.mark.parametrize(
    ("name", "most"),
    [("int8", 0.009), ("int4", 0.083), ("fp8", 0.027), ("mxfp8", 0.028), ("mxfp4", 0.115)],
)
def test_errors_are_what_the_bits_allow_and_rows_are_independent(name, most):
    stack = random(2, 100, 960)
    stack[0, 0], stack[0, 1] = 0, stack[0, 1] * 1e-20
    whole = decode(quantize(stack, SCHEMES[name]))
    assert relative_error(whole, stack) < most
    assert not whole[0, 0].any()
    assert relative_error(whole[0, 1].double(), stack[0, 1].double()) < 1.2 * most
    assert torch.equal(decode(quantize(stack[1, 57:58], SCHEMES[name])), whole[1, 57:58])


def test_fp8_takes_a_partial_block_and_mx_does_not():
    matrix = random(4, 136)
    matrix[:, 128:] *= 1e-6
    assert relative_error(decode(quantize(matrix, SCHEMES["fp8"]))[:, 128:], matrix[:, 128:]) < 0.04
    with pytest.raises(ValueError, match="136 channels"):
        quantize(matrix, SCHEMES["mxfp8"])


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp8"])
def test_an_outlier_spoils_neither_its_row_nor_others(name):
    x = random(3, 1024)
    x[0, 7], x[1] = 300, x[1] * 1e-9
    rounded = round_activations(x, SCHEMES[name])
    assert relative_error(rounded[0, 8:], x[0, 8:]) < 0.05  # unrotated int8 would give 0.6
    assert torch.equal(rounded[1:], round_activations(x[1:], SCHEMES[name]))
    assert 0 < relative_error(rounded[1], x[1]) < 0.03
