"""Dense feed-forward layers."""

from dataclasses import dataclass

from torch import Tensor

from samewise.models.layers.blocks import Pass
from samewise.models.layers.linear import Linear
from samewise.models.scope import Scope
from samewise.ops.specs import Activation


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        return self.down(self.up(x), residual)


def gated_mlp(
    scope: Scope,
    width: int | None = None,
    *,
    bias: bool = False,
    gate_scale: float = 1.0,
    output_scale: float = 1.0,
) -> MLP:
    """down(act(gate(x)) * up(x)). `width` defaults to the config's `intermediate_size`."""
    width = width or scope.config["intermediate_size"]
    own = scope.share_width(width)
    gate, up = (scope.matrix(name, width, rows=own, bias=bias) for name in ("gate_proj", "up_proj"))
    down = scope.matrix("down_proj", scope.config["hidden_size"], width, columns=own, bias=bias)
    activation = Activation(scope.function(), gated=True)
    return MLP(
        Linear(scope, gate.scaled(gate_scale), up, activation=activation),
        Linear(scope, down.scaled(output_scale)),
    )
