"""The plan: which scheme each module is loaded in."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from math import prod
from typing import Any

import torch

from samewise.args import Context
from samewise.contracts.errors import ConfigError
from samewise.contracts.published import Published, read_published
from samewise.contracts.schemes import NO_SCHEME, SCHEMES, Scheme, find_scheme, parse_rules
from samewise.models.encoded import EncodedFiles
from samewise.models.modules import TEXT_PREFIXES, Index, Module, Stored
from samewise.models.tensors import Tensors
from samewise.ops import encoding
from samewise.ops.weights import Weight


class Precision:
    """A module follows the first rule that matches it, else the checkpoint or `--quantization`."""

    def __init__(self, context: Context, modules: Sequence[Module]) -> None:
        args = context.args
        self.device, self.dtype = torch.device(args.device), getattr(torch, args.dtype)
        self.sm = context.platform.sm if args.device == "cuda" else None
        published = read_published(context.model.raw)
        self.files = EncodedFiles(published) if published and args.load_format != "dummy" else None
        self.ruled = _apply_rules(args.quantization_rules, modules)
        default = None if published else find_scheme(args.quantization or NO_SCHEME)

        def choose(module: Module) -> Scheme | None:
            if module in self.ruled:
                return self.ruled[module]
            if published is None:
                return _by_default(module, default)
            return published.scheme if _is_covered(module, published) else None

        self.schemes = {module: choose(module) for module in modules}
        for module, scheme in self.schemes.items():
            _check_channels(module, scheme, module.shape[-1])
        _check_pairs({module.name: scheme for module, scheme in self.schemes.items()})

    def read(self, tensors: Tensors, module: Module, stored: Stored, index: Index) -> Weight:
        """Some rows and columns of one matrix."""
        scheme = self.schemes[module]
        if self.files and self.files.holds(tensors, stored):
            if module not in self.ruled or scheme == self.files.scheme:
                return self.files.read(tensors, stored, index)
            whole_rows = self.files.read(tensors, stored, (*index[:-1], slice(None)))
            values = encoding.decode(whole_rows)[:, index[-1]]
        else:
            values = tensors.read_plain(stored, index)
            if self.files and module not in self.ruled:
                scheme = None  # its publisher left it plain
        if scheme is None:
            return Weight(values)
        _check_channels(module, scheme, values.shape[1])
        return encoding.quantize(values.to(self.device), scheme)

    def describe(self) -> dict[str, Any]:
        """The bytes of the whole model's matrices, and of each kind of module across the layers."""
        kinds = defaultdict(list)
        for module, scheme in self.schemes.items():
            *rows, channels = module.shape
            row_bytes = scheme.row_bytes(channels) if scheme else channels * self.dtype.itemsize
            kinds[re.sub(r"\.\d+\.", ".*.", module.name), scheme].append(prod(rows) * row_bytes)
        modules: list[dict[str, Any]] = [
            {
                "modules": pattern,
                "count": len(sizes),
                "scheme": scheme.name if scheme else NO_SCHEME,
                "fast": bool(scheme and scheme.is_fast(self.sm)),
                "bytes": sum(sizes),
            }
            for (pattern, scheme), sizes in kinds.items()
        ]
        return {"bytes": sum(kind["bytes"] for kind in modules), "modules": modules}


def _is_quantizable(module: Module) -> bool:
    return module.role not in ("gate", "latent")


def _is_covered(module: Module, published: Published) -> bool:
    """A multimodal checkpoint lists what it left plain under its own longer names."""
    names = (re.sub(r"^model\.", prefix, module.name) for prefix in ("model.", *TEXT_PREFIXES))
    return module.role in ("linear", "expert") and all(map(published.covers, names))


def _by_default(module: Module, scheme: Scheme | None) -> Scheme | None:
    if scheme is None or not _is_quantizable(module):
        return None
    is_sensitive = module.role in ("embedding", "head") or module.name.endswith(".v_proj")
    return SCHEMES[scheme.wider] if scheme.wider and is_sensitive else scheme


def _apply_rules(text: str | None, modules: Sequence[Module]) -> dict[Module, Scheme | None]:
    ruled: dict[Module, Scheme | None] = {}
    for pattern, scheme in parse_rules(text) if text else ():
        matches = [m for m in modules if fnmatchcase(m.name, pattern)]
        open_matches = [m for m in matches if m not in ruled and (not scheme or _is_quantizable(m))]
        if open_matches:
            ruled |= dict.fromkeys(open_matches, scheme)
            continue
        if not matches:
            names = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", module.name) for module in modules)
            reason = f"matches no module. This model has {', '.join(names)}"
        elif any(module in ruled for module in matches):
            reason = f"has no effect, since earlier rules take {matches[0].name} and the like"
        else:
            reason = f"matches only modules that stay unquantized, such as {matches[0].name}"
        raise ConfigError(f"--quantization-rules: {pattern!r} {reason}.")
    return ruled


def _check_channels(module: Module, scheme: Scheme | None, channels: int) -> None:
    if scheme and channels % scheme.channel_multiple:
        share = "" if channels == module.shape[-1] else " on each rank (see --tp-size)"
        raise ConfigError(
            f"{module.name} has {channels} input channels{share}, but {scheme.name} needs a "
            f"multiple of {scheme.channel_multiple}. Give it int8, fp8 or {NO_SCHEME} with "
            "--quantization-rules."
        )


def _check_pairs(schemes: dict[str, Scheme | None]) -> None:
    for name, scheme in schemes.items():
        partner = name.replace(".gate_proj", ".up_proj")
        if schemes.get(partner, scheme) != scheme:
            raise ConfigError(f"{name} and {partner} run as one product, so give them one scheme.")
