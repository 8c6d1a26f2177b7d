import pytest
import torch

from samewise.ops.base import OpsSettings


@pytest.fixture
def settings():
    """The GPU if there is one, and the interpreter otherwise."""
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
    )
    return OpsSettings(torch.device(device), dtype, dtype)
