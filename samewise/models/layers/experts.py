"""Mixtures of experts. Each rank holds a slice of every expert's width."""

from dataclasses import dataclass

from torch import Tensor

from samewise.models.layers.blocks import Mixer, Pass
from samewise.models.layers.linear import Linear
from samewise.models.modules import Module, Part, Stored
from samewise.models.scope import Scope
from samewise.ops.specs import Activation, Routing


@dataclass(frozen=True)
class Experts:
    up: Linear
    down: Linear
    routing: Routing

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        ops = self.up.ops
        chosen, weights = ops.route(logits, self.routing)
        return ops.experts(x, self.up.matrix, self.down.matrix, chosen, weights, residual)


class Mixture:
    """A router, its experts, and optionally a shared expert that every token passes through."""

    def __init__(
        self,
        scope: Scope,
        experts: Experts,
        shared: Mixer | None = None,
        router: str = "gate",
        bias: bool = False,
    ) -> None:
        count = experts.up.parts[0].module.shape[0]
        self.router = Linear(scope, scope.matrix(router, count, bias=bias, role="gate"))
        self.experts, self.shared = experts, shared

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        if self.shared:
            residual = self.shared(x, run, residual)
        return self.experts(x, self.router(x, float32=True), residual)


def gated_experts(
    scope: Scope, count: int, width: int, routing: Routing, output_scale: float | Tensor = 1.0
) -> Experts:
    """The gated MLPs under `experts`. `output_scale` is one number, or `[count, 1]`."""
    hidden, own = scope.config["hidden_size"], scope.share_width(width)
    gate_and_up = [
        expert_part(scope, "gate_up_proj", (count, 2 * width, hidden), own, half=half)
        for half in (0, 1)
    ]
    down = expert_part(scope, "down_proj", (count, hidden, width), columns=own)
    return Experts(
        Linear(scope, *gate_and_up, activation=Activation(scope.function(), gated=True)),
        Linear(scope, down.scaled(output_scale)),
        routing,
    )


def expert_part(
    scope: Scope,
    name: str,
    shape: tuple[int, int, int],
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    half: int | None = None,
) -> Part:
    """A stack under `experts`, from one tensor or from one for each expert.

    `half` takes the `rows` from the gates (0) or the ups (1) of a `gate_up_proj`.
    """
    prefix = f"{scope.prefix}experts."
    module = Module(prefix + name, shape, "expert")
    count, outputs, inputs = shape
    if half is not None:
        name, outputs = ("gate_proj", "up_proj")[half], outputs // 2
    if scope.loader.tensors.has_prefix(f"{prefix}0."):
        stored = [Stored(f"{prefix}{i}.{name}.weight", (outputs, inputs)) for i in range(count)]
        return scope.part(module, stored, rows, columns)
    if half and rows is not None:
        rows = rows + outputs
    return scope.part(module, [Stored(module.name, shape)], rows, columns)


def biased_routing(scope: Scope) -> Routing:
    """DeepSeek-V3's: sigmoid scores, a bias that only steers the choice, and groups."""
    config = scope.config
    return Routing(
        top_k=config["num_experts_per_tok"],
        score=scope.require("scoring_func", "sigmoid"),
        normalize=bool(config["norm_topk_prob"]),
        scale=float(config["routed_scaling_factor"]),
        bias=scope.tensor("gate.e_score_correction_bias", config["n_routed_experts"]),
        groups=config["n_group"],
        top_groups=config["topk_group"],
        group_top=2,
    )
