"""The constant settings that layers hand to ops. Their tensors are float32, on the device."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from samewise.contracts.cache import TokenCache

Function = Literal["identity", "silu", "sigmoid", "gelu_tanh", "relu2", "soft_cap", "swiglu_oai"]


@dataclass(frozen=True)
class Activation:
    """What follows a matrix product.

    `gated`: the matrix's first half is the gate g and its second half u, giving f(g) * u.
    `soft_cap` is limit * tanh(x / limit). `swiglu_oai` is always gated: with g at most `limit`
    and u within it, (u + 1) * g * sigmoid(1.702 * g).
    """

    function: Function = "identity"
    gated: bool = False
    limit: float = 0.0


NO_ACTIVATION = Activation()


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization of each run of `group` channels, times `weight`."""

    weight: Tensor  # [group], shared by the runs, or one for every channel
    group: int
    eps: float


@dataclass(frozen=True, eq=False)
class Attention:
    """Query p sees key k if k <= p or not `causal`, and if |p - k| < `window`."""

    heads: int
    scale: float
    window: int | None = None
    causal: bool = True
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that join the softmax's denominator


@dataclass(frozen=True, eq=False)
class PagedCache:
    """One layer's keys and values. The first dimension is the page; the rest is the back end's.

    A slot that was never written may hold anything, NaN included.
    """

    declared: TokenCache
    page_size: int
    keys: Tensor
    values: Tensor | None  # None with `value_in_key`


@dataclass(frozen=True, eq=False)
class Decay:
    """A recurrence's step for each head: dt = clamp(softplus(x + bias)), decay = exp(rate * dt)."""

    rate: Tensor  # [heads] -exp(A_log)
    bias: Tensor  # [heads]
    limits: tuple[float, float] = (0.0, float("inf"))


@dataclass(frozen=True, eq=False)
class Routing:
    """How a token chooses `top_k` experts.

    Scores are the softmax or sigmoid of the logits. Experts are ranked by score + `bias`, ties to
    the lower index, within the `top_groups` best of `groups` equal groups; a group ranks by the
    sum of its `group_top` best. The weights are the chosen scores, divided by their sum
    (plus 1e-20) if `normalize`, times `scale`.
    """

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
