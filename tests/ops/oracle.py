"""Comparing a back end with the reference."""

import dataclasses

import torch

from samewise.ops import create_ops


def random(*shape):
    """The same values for the same shape, exact in every dtype."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.bfloat16().half().float()


def activation(ops, values):
    """`values`, rounded to the model's dtype, as this back end's ops hand them on."""

    values = values.to(ops.settings.device, ops.settings.dtype)
    return values.float() if type(ops).__name__ == "CpuOps" else values


def variant(ops, **settings):
    return type(ops)(dataclasses.replace(ops.settings, **settings))


def assert_like_reference(ops, compute):
    """`compute(ops)` gives what the reference does, up to the rounding of its result."""
    got, wanted = compute(ops), compute(create_ops("reference", ops.settings))
    tolerance = max(2 * torch.finfo(got.dtype).eps, 2e-5)
    torch.testing.assert_close(got.float(), wanted.float(), rtol=tolerance, atol=tolerance)
    return got
