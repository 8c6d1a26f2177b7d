"""The functions that follow a matrix product."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from samewise.ops.specs import Activation

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def activate(x: Tensor, activation: Activation) -> Tensor:
    limit = activation.limit
    if activation.function == "soft_cap":
        return limit * torch.tanh(x / limit)
    if not activation.gated:
        return FUNCTIONS[activation.function](x)
    gate, up = x.chunk(2, dim=1)
    if activation.function == "swiglu_oai":
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)
    return FUNCTIONS[activation.function](gate) * up
