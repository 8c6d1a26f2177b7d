"""Where weights come from: safetensors files, or a seeded generator."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samewise.contracts.errors import ConfigError
from samewise.models.modules import Index, Stored

MAPPED_BYTES = 64 << 20  # a file is unmapped after this much, so that its pages leave the process


class Tensors:
    """A source of tensors. The defaults suit one that makes up whatever it is asked for."""

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        """`index` of the tensor, which must have `shape`. Copy the result to keep it."""
        raise NotImplementedError

    def read_plain(self, stored: Stored, index: Index) -> Tensor:
        """Some rows and columns of a matrix that is not quantized."""
        if stored.transposed:
            (*stack, outputs, inputs), (*expert, rows, columns) = stored.shape, index
            values = self.read(stored.name, (*stack, inputs, outputs), (*expert, columns, rows)).T
        else:
            values = self.read(stored.name, stored.shape, index)
        if not values.is_floating_point() or values.element_size() == 1:
            raise ConfigError(
                f"Tensor {stored.name} holds {values.dtype} codes, but config.json has no "
                "quantization_config that says how to read them, or their scales are missing."
            )
        return values

    def shape(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def __contains__(self, name: str) -> bool:
        return False

    def has_prefix(self, prefix: str) -> bool:
        return False

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are there, with different contents."""
        return False

    def skip(self, pattern: str) -> None:
        """Allow the tensors whose names start with this regular expression to go unread."""

    def finish(self) -> None:
        """Let go of the source, and refuse it if the model has no use for some of it."""


class Checkpoint(Tensors):
    """A folder of safetensors. `renames` are regular expressions, applied in order."""

    def __init__(
        self, folder: Path, renames: Mapping[str, str] | None = None, unused: Iterable[str] = ()
    ) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, str]] = {}
        self.mapped: dict[Path, Any] = {}
        self.mapped_bytes = 0
        for path in _weight_files(folder):
            for key in self._open(path).keys():  # noqa: SIM118 (not a dict)
                name = key
                for pattern, replacement in (renames or {}).items():
                    name = re.sub(pattern, replacement, name)
                self.places[name] = path, key
        self.unread = set(self.places)
        for pattern in unused:
            self.skip(pattern)

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        if self.shape(name) != tuple(shape):
            raise ConfigError(
                f"Tensor {self.places[name][1]} in {self.folder} has shape "
                f"{list(self.shape(name))}, but config.json implies {list(shape)}."
            )
        self.unread.discard(name)
        piece = self._slice(name)[index]
        self.mapped_bytes += piece.nbytes
        if self.mapped_bytes > MAPPED_BYTES:
            self._unmap()
        return piece

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.places)

    def differ(self, first: str, second: str) -> bool:
        if first not in self or second not in self:
            return False
        shape, rows = self.shape(first), 4096
        return shape != self.shape(second) or not all(
            torch.equal(*(self.read(name, shape, (piece,)).float() for name in (first, second)))
            for piece in (slice(row, row + rows) for row in range(0, shape[0], rows))
        )

    def skip(self, pattern: str) -> None:
        self.unread = {name for name in self.unread if not re.match(pattern, name)}

    def finish(self) -> None:
        self._unmap()
        if keys := sorted(self.places[name][1] for name in self.unread):
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ConfigError(
                f"Unexpected tensors in {self.folder}: {', '.join(keys[:3])}{more}. Either they "
                "do not belong to its config.json, or this variant of the model is not supported."
            )

    def _slice(self, name: str) -> Any:
        if name not in self.places:
            raise ConfigError(
                f"Tensor {name} is missing from {self.folder}. "
                "Check that the weights are complete and belong to its config.json."
            )
        path, key = self.places[name]
        return self._open(path).get_slice(key)

    def _open(self, path: Path) -> Any:
        if path not in self.mapped:
            try:
                self.mapped[path] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"Cannot read {path}: {error}. Download it again.") from error
        return self.mapped[path]

    def _unmap(self) -> None:
        self.mapped.clear()
        self.mapped_bytes = 0


def _weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Others may hold the model in another naming."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise ConfigError(
            f"{folder} has neither {single.name} nor {index.name}. Only safetensors are loaded; "
            "pass --load-format dummy to run on random weights."
        )
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise ConfigError(f"Cannot read {index}: {error!r}. Download it again.") from error
    return [folder / name for name in sorted(names)]


class RandomTensors(Tensors):
    """Overlapping views of one run of noise.

    A model of any size costs nothing to generate, and an element depends only on its tensor's
    name and its index, so every rank and device sees the same model.
    """

    LENGTH = 1 << 22
    STRIDES = (29, 3, 1)

    def __init__(self, seed: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.noise = torch.randn(self.LENGTH, generator=generator).to(device)
        self.scaled: dict[float, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        start = zlib.crc32(name.encode()) % (self.LENGTH // 8)
        layout = shape, self.STRIDES[-len(shape) :], start
        if len(shape) == 1 or name.endswith("bias"):
            is_multiplier = not name.endswith(("bias", "A_log"))
            return self.noise.as_strided(*layout)[index] * 0.05 + float(is_multiplier)
        # Attention averages over tokens. At full strength it would make all hidden states alike,
        # and they would all choose the same experts.
        deviation = shape[-1] ** -0.5 * (0.05 if ".o_proj." in name else 1.0)
        if deviation not in self.scaled:
            self.scaled[deviation] = (self.noise * deviation).bfloat16()
        return self.scaled[deviation].as_strided(*layout)[index]

    def finish(self) -> None:
        self.scaled.clear()
