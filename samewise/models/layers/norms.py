"""A norm over channels that the ranks share out."""

from torch import Tensor

from samewise.models.scope import Scope
from samewise.ops.specs import Norm


class WideNorm:
    """Normalizes each of `groups` equal runs of `size` channels, of which this rank has some."""

    def __init__(
        self, scope: Scope, name: str, size: int, channels: Tensor, groups: int = 1
    ) -> None:
        self.ops = scope.ops
        whole = scope.norm(name, size)
        ranks = self.ops.ranks.size
        self.gathers = groups < ranks
        # The other ranks' channels are gathered only for their magnitude, so any weight serves
        # for them. Heads that several ranks hold repeat equally, which keeps the mean square.
        weight = whole.weight[channels].repeat(ranks if self.gathers else 1)
        self.norm = Norm(weight, len(channels) * ranks // groups, whole.eps)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gathers:
            return self.ops.norm(x, self.norm)
        first = self.ops.ranks.rank * x.shape[1]
        return self.ops.norm(self.ops.all_gather(x), self.norm)[:, first : first + x.shape[1]]
