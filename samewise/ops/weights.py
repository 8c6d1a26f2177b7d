"""A matrix on its way from the checkpoint to a back end."""

from dataclasses import dataclass

from torch import Tensor

from samewise.contracts.schemes import Scheme


@dataclass(frozen=True)
class Weight:
    """`[N, K]`, or `[E, N, K]` for a stack, in the one layout that every back end packs from.

    With a scheme, an element is its code's value times its block's scale. `values` is then int8,
    float8_e4m3fn, or uint8 `[..., N, K / 2]` with the even channel in the low four bits (an int4
    is stored plus 8). `scales` is `[..., N, blocks]` in the scheme's scale format, with E8M0 as
    uint8. A scheme may rotate the rows first, so a weight can be cut or joined by rows only.
    """

    values: Tensor
    scales: Tensor | None = None
    scheme: Scheme | None = None

    @property
    def channels(self) -> int:
        """K."""
        return self.values.shape[-1] * (8 // self.scheme.bits if self.scheme else 1)
