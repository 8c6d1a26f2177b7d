"""The invariant back ends. Triton runs on the GPU if there is one, and interpreted otherwise."""

import os

import pytest
import torch

from samewise.ops import create_ops
from samewise.ops.base import OpsSettings

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
TRITON_NARROW = "bfloat16" if ON_GPU else "float16"  # the interpreter gets bfloat16 products wrong


def _create(name, dtype):
    device = torch.device("cuda" if name == "triton" and ON_GPU else "cpu")
    dtype = getattr(torch, dtype)
    ops = create_ops(name, OpsSettings(device, dtype, dtype, threads=2))
    ops.name, ops.interpreted = name, name == "triton" and not ON_GPU
    return ops


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    """Each back end in float32."""
    return _create(request.param, "float32")


@pytest.fixture(params=["cpu-float32", "cpu-bfloat16", f"triton-{TRITON_NARROW}"])
def typed_backend(request):
    """Each back end in the dtypes that it serves in."""
    return _create(*request.param.split("-"))
