"""How attention, MLPs and the like join the residual stream."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import Tensor

from samewise.models.base import Step
from samewise.models.scope import Scope


@dataclass
class Pass:
    """One run through the layers."""

    step: Step
    shared: dict[Hashable, Tensor] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A value that the first layer to ask computes for all."""
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]


# mixer(x, run, residual) is this rank's term of a sum over ranks, plus `residual`.
Mixer = Callable[[Tensor, Pass, Tensor | None], Tensor]
# stage(x, run) is the next value of the residual stream.
Stage = Callable[[Tensor, Pass], Tensor]


class Residual:
    """x + after(mixer(before(x))), where `before` and `after` name optional norms."""

    def __init__(
        self, scope: Scope, before: str | None, mixer: Mixer, after: str | None = None
    ) -> None:
        self.ops = scope.ops
        self.mixer = mixer
        self.before, self.after = (scope.norm(name) if name else None for name in (before, after))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        ops = self.ops
        normed = ops.norm(x, self.before) if self.before else x
        if self.after is None and ops.ranks.size == 1:
            return self.mixer(normed, run, x)
        update = ops.all_reduce(self.mixer(normed, run, None))
        return ops.norm(update, self.after, x) if self.after else ops.add(update, x)


def pre_normed(scope: Scope, mixer: Mixer, mlp: Mixer) -> list[Stage]:
    """Llama's layer."""
    return [
        Residual(scope, "input_layernorm", mixer),
        Residual(scope, "post_attention_layernorm", mlp),
    ]


def post_normed(scope: Scope, mixer: Mixer, mlp: Mixer, sandwich: bool = False) -> list[Stage]:
    """A layer that normalizes each update, and with `sandwich` each input too."""
    before = ("input_layernorm", "pre_feedforward_layernorm") if sandwich else (None, None)
    return [
        Residual(scope, before[0], mixer, "post_attention_layernorm"),
        Residual(scope, before[1], mlp, "post_feedforward_layernorm"),
    ]
