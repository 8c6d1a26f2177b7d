"""Low-precision schemes: how a matrix and its input are stored."""

from typing import Literal

from msgspec import Struct


class Scheme(Struct, frozen=True, kw_only=True):
    """Blocks run along input channels, and the last may be partial. Block 0 is the whole row."""

    name: str
    weight_format: Literal["int8", "int4", "e4m3", "e2m1"]
    weight_block: int
    activation_format: Literal["int8", "e4m3"] | None = None  # None: the model's dtype
    activation_block: int = 0
