"""What a layer is built from: a place among the tensor names, the config, and a rank's share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samewise.contracts.cache import CacheDeclaration
from samewise.contracts.errors import ConfigError
from samewise.models.loader import Loader
from samewise.models.modules import Module, Part, Role, Stored
from samewise.ops.base import Ops
from samewise.ops.specs import Function, Norm

BLOCK = 32  # channels under one scale in the 4-bit schemes, which ranks should not cut through
FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}


@dataclass(frozen=True, eq=False)
class Scope:
    """`scope / "mlp"` steps down the tensor names, as a path does."""

    loader: Loader
    config: Mapping[str, Any]
    prefix: str = ""
    norm_offset: float = 0.0  # 1 where norms multiply by 1 + weight

    @property
    def ops(self) -> Ops:
        return self.loader.ops

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    # The config

    def using(self, **overrides: Any) -> "Scope":
        return replace(self, config={**self.config, **overrides})

    def require(self, key: str, *implemented: Any) -> Any:
        """The config's value, refused unless it is implemented. The first is the default."""
        value = self.config.get(key, implemented[0])
        if value not in implemented:
            raise unsupported(key, value, implemented)
        return value

    def function(self, key: str = "hidden_act") -> Function:
        return FUNCTIONS[self.require(key, *FUNCTIONS)]

    # Sharing among ranks

    def share(self, count: int, size: int = 1, copied: bool = False) -> Tensor:
        """The channels of this rank's items, out of `count` items of `size` channels.

        If `copied`, neighbouring ranks take the same item when there are more ranks than items.
        """
        ranks = self.ops.ranks
        if count % ranks.size and not (copied and ranks.size % count == 0):
            raise ConfigError(f"--tp-size {ranks.size} does not divide {count} in {self.prefix}*")
        first = ranks.rank * count // ranks.size
        return torch.arange(first * size, (first + max(1, count // ranks.size)) * size)

    def share_width(self, width: int) -> Tensor:
        """This rank's part of an MLP's width, which need not divide evenly."""
        rank, size = self.ops.ranks.rank, self.ops.ranks.size
        unit = BLOCK if width % BLOCK == 0 and width >= BLOCK * size else 1
        units = width // unit
        return torch.arange(rank * units // size * unit, (rank + 1) * units // size * unit)

    # Weights

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, whole, in float32 on the device."""
        stored = self.loader.tensors.read(self.prefix + name, shape)
        return stored.to(self.ops.settings.device, torch.float32, copy=True)

    def norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self.config["hidden_size"]
        weight = self.tensor(f"{name}.weight", size) + self.norm_offset
        return Norm(weight, size, self.config["rms_norm_eps"])

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int | None = None,
        *,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
        bias: bool = False,
        role: Role = "linear",
    ) -> Part:
        """Declare some `rows` or a run of `columns` of a matrix.

        Both sizes are the whole matrix's, and `inputs` defaults to the hidden size.
        """
        shape = outputs, inputs or self.config["hidden_size"]
        stored = Stored(f"{self.prefix}{name}.weight", shape)
        whole_bias = self.tensor(f"{name}.bias", outputs) if bias else None
        return self.part(
            Module(self.prefix + name, shape, role), [stored], rows, columns, whole_bias
        )

    def part(
        self,
        module: Module,
        stored: list[Stored],
        rows: Tensor | None = None,
        columns: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Part:
        """As `matrix`, for a module that lies in any `stored` tensors. `bias` is the whole one."""
        *_, outputs, inputs = stored[0].shape
        rows = torch.arange(outputs) if rows is None else rows
        if columns is not None and self.ops.ranks.rank:
            bias = None  # the ranks' results are summed, so only the first adds it
        run = slice(0, inputs) if columns is None else slice(int(columns[0]), int(columns[-1]) + 1)
        return Part(module, stored, rows, run, None if bias is None else bias.cpu()[..., rows])

    def cache(self, declared: CacheDeclaration) -> int:
        """Declare a cache, and return its place in `Step.storage`."""
        self.loader.caches.append(declared)
        return len(self.loader.caches) - 1


def unsupported(key: str, value: Any, implemented: tuple[Any, ...]) -> ConfigError:
    return ConfigError(
        f"The model's config has {key} = {value!r}, which samewise does not implement for this "
        f"architecture. It implements {', '.join(map(repr, implemented))}."
    )
