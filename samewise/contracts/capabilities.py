"""What each back end can do. Selection reads this table and nothing else."""

from typing import Literal

from msgspec import Struct

from samewise.contracts.platform import Platform

Feature = Literal["windows", "sinks", "soft caps", "non-causal blocks", "MLA"]
_EVERY_FEATURE: frozenset[Feature] = frozenset(
    {"windows", "sinks", "soft caps", "non-causal blocks", "MLA"}
)


class Needs(Struct, frozen=True, kw_only=True):
    """What a model and its arguments ask of a back end."""

    dtype: str
    page_size: int
    head_sizes: frozenset[int]  # of the heads that are not latent
    features: frozenset[Feature]


class Backend(Struct, frozen=True, kw_only=True):
    name: str
    devices: tuple[str, ...]
    invariant: bool
    dtypes: tuple[str, ...]
    min_sm: int = 0
    packages: tuple[str, ...] = ()
    head_sizes: range | tuple[int, ...] | None = None  # None: any
    page_sizes: tuple[int, ...] | None = None
    features: frozenset[Feature] = _EVERY_FEATURE
    # From this SM on, prefill over a cached MLA prefix may run in chunks and merge their softmaxes.
    chunked_mla_sm: int | None = None

    def objection(self, needs: Needs, platform: Platform) -> str | None:
        """Why this back end cannot serve, or None if it can."""
        interpreted = self.name == "triton" and platform.interprets_triton
        if platform.device not in self.devices and not interpreted:
            return f"it runs on {' or '.join(self.devices)}, and the device is {platform.device}"
        if platform.device == "cuda" and platform.sm < self.min_sm:
            return f"it needs SM {self.min_sm} or newer, and the GPU is SM {platform.sm}"
        for package in self.packages:
            if package not in platform.packages:
                return f"{package} is not installed (pip install 'samewise[{self.name}]')"
        if needs.dtype not in self.dtypes:
            return f"it takes --dtype {' or '.join(self.dtypes)}, not {needs.dtype}"
        if self.page_sizes is not None and needs.page_size not in self.page_sizes:
            return f"it takes a --page-size in {self.page_sizes}, not {needs.page_size}"
        for size in sorted(needs.head_sizes):
            if self.head_sizes is not None and size not in self.head_sizes:
                return f"it does not support this model's head size of {size}"
        if missing := needs.features - self.features:
            return f"it does not support {' or '.join(sorted(missing))}, which this model uses"
        return None

    def mla_prefill(self, sm: int, deterministic: bool) -> Literal["whole", "chunked"]:
        """How prefill attends to a cached latent prefix: in one pass, or merged from chunks."""
        allowed = self.chunked_mla_sm is not None and sm >= self.chunked_mla_sm
        return "chunked" if allowed and not deterministic else "whole"


_ALL_DTYPES = ("bfloat16", "float16", "float32")

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            name="cpu",
            devices=("cpu",),
            invariant=True,
            dtypes=("bfloat16", "float32"),
        ),
        Backend(
            name="triton",
            devices=("cuda",),
            invariant=True,
            dtypes=_ALL_DTYPES,
            min_sm=75,
            packages=("triton",),
            head_sizes=range(2, 513),
        ),
        Backend(
            name="flashinfer",
            devices=("cuda",),
            invariant=False,
            dtypes=("bfloat16", "float16"),
            min_sm=75,
            packages=("flashinfer", "triton"),
            head_sizes=(64, 128, 256, 512),
            features=_EVERY_FEATURE - {"sinks"},
            # Merging is inaccurate on SM 90.
            chunked_mla_sm=100,
        ),
        Backend(name="reference", devices=("cpu", "cuda"), invariant=False, dtypes=_ALL_DTYPES),
    )
}
