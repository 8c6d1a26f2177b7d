"""Low-precision schemes: how a matrix and its input are stored."""

from math import gcd
from typing import Literal

from msgspec import Struct

from samewise.contracts.errors import ConfigError

NO_SCHEME = "none"
SCALE_BYTES = {"float32": 4, "bfloat16": 2, "e8m0": 1}


class Scheme(Struct, frozen=True, kw_only=True):
    """Blocks run along input channels, so no scale is shared by two tokens. 0 is the whole row.

    An input's int8 codes have one scale for the row; its e4m3 codes have powers of two.
    """

    name: str
    weight_format: Literal["int8", "int4", "e4m3", "e2m1"]
    weight_block: int
    scale_format: Literal["float32", "bfloat16", "e8m0"] = "float32"
    activation_format: Literal["int8", "e4m3"] | None = None  # None: the model's dtype
    activation_block: int = 0
    # Weight and input both pass through Hadamard transforms of up to this many channels. That
    # leaves their product as it is and spreads outliers, so that one scale can serve a row.
    max_rotation: int = 1
    aliases: tuple[str, ...] = ()
    wider: str | None = None  # the default scheme of the modules that four bits hurt most
    # Where the arithmetic itself is in low precision. Elsewhere a scheme saves only memory.
    fast_on_cpu: bool = False
    fast_from_sm: int | None = None

    @property
    def bits(self) -> int:
        return 4 if self.weight_format in ("int4", "e2m1") else 8

    @property
    def channel_multiple(self) -> int:
        """What must divide a row's length. Only FP8 with float scales has partial blocks."""
        if self.weight_format == "e4m3" and self.scale_format == "float32":
            return 1
        return self.weight_block or 8 // self.bits

    def is_fast(self, sm: int | None) -> bool:
        """On a GPU of this SM version, or on a CPU (None)."""
        if sm is None:
            return self.fast_on_cpu
        return self.fast_from_sm is not None and sm >= self.fast_from_sm

    def rotation(self, channels: int) -> int:
        return gcd(channels, self.max_rotation)

    def blocks(self, channels: int) -> int:
        return -(-channels // (self.weight_block or channels))

    def row_bytes(self, channels: int) -> int:
        return channels * self.bits // 8 + self.blocks(channels) * SCALE_BYTES[self.scale_format]


_CATALOGUE = (
    Scheme(
        name="int8",
        aliases=("w8a8",),
        weight_format="int8",
        weight_block=0,
        activation_format="int8",
        max_rotation=512,
        fast_on_cpu=True,
        fast_from_sm=80,
    ),
    Scheme(
        name="int4",
        aliases=("w4a8",),
        weight_format="int4",
        weight_block=32,
        scale_format="bfloat16",
        activation_format="int8",
        max_rotation=512,
        wider="int8",
        fast_on_cpu=True,
    ),
    Scheme(
        name="fp8",
        aliases=("block_fp8", "fp8_e4m3"),
        weight_format="e4m3",
        weight_block=128,
        activation_format="e4m3",
        activation_block=128,
        fast_from_sm=89,
    ),
    Scheme(
        name="mxfp8",
        aliases=("mxfp8_e4m3",),
        weight_format="e4m3",
        weight_block=32,
        scale_format="e8m0",
        activation_format="e4m3",
        activation_block=32,
    ),
    Scheme(
        name="mxfp4",
        aliases=("mxfp4_e2m1",),
        weight_format="e2m1",
        weight_block=32,
        scale_format="e8m0",
        wider="mxfp8",
    ),
)
SCHEMES = {scheme.name: scheme for scheme in _CATALOGUE}


def find_scheme(name: str) -> Scheme | None:
    """The scheme with this name or alias, or None for `NO_SCHEME`."""
    if name.lower() == NO_SCHEME:
        return None
    for scheme in _CATALOGUE:
        if name.lower() in (scheme.name, *scheme.aliases):
            return scheme
    raise ConfigError(
        f"Unknown quantization scheme {name!r}. Use {', '.join(SCHEMES)} or {NO_SCHEME}."
    )


def parse_rules(text: str) -> list[tuple[str, Scheme | None]]:
    """`PATTERN=SCHEME,...` as (pattern, scheme) pairs, in order."""
    rules = []
    for rule in text.split(","):
        pattern, _, name = (part.strip() for part in rule.partition("="))
        if not pattern or not name:
            raise ConfigError(
                f"--quantization-rules: {rule!r} is not PATTERN=SCHEME, as in '*.mlp.*=int4'."
            )
        try:
            rules.append((pattern, find_scheme(name)))
        except ConfigError as error:
            raise ConfigError(f"--quantization-rules, for {pattern!r}: {error}") from None
    return rules
