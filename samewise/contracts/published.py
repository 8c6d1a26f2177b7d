"""Checkpoints that were published in low precision, as their `quantization_config` tells."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from samewise.contracts.errors import ConfigError
from samewise.contracts.schemes import SCHEMES, Scheme

SMALLEST_BLOCK = 32
_FP8_BLOCKS = (SMALLEST_BLOCK, 64, 128)  # a GPU holds a whole block in one tile
_GROUPS = (0, *_FP8_BLOCKS, 256)


class Published(Struct, frozen=True, kw_only=True):
    method: str
    scheme: Scheme
    block_rows: int = 1  # rows that share a scale in the files; 0 is all of them
    targets: tuple[str, ...] = (".*",)  # regular expressions, matched from a name's start
    ignored: tuple[str, ...] = ()

    def covers(self, module: str) -> bool:
        """Whether the config calls this linear module quantized. When loading, the files decide."""
        targeted = any(re.match(pattern, module) for pattern in self.targets)
        return targeted and not any(re.match(pattern, module) for pattern in self.ignored)

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.method, self.scheme.name, *self.scheme.aliases)


def read_published(config: Mapping[str, Any]) -> Published | None:
    """From config.json. A format that samewise cannot read is refused by name."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not settings:
        return None
    method = settings.get("quant_method", "an unnamed method")
    if method not in _READERS:
        _refuse(method)
    return _READERS[method](settings)


def _refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"This checkpoint is quantized with {what}, which samewise cannot read. It reads block FP8,"
        " MXFP4, and compressed-tensors W8A8 and W4A16. Use one of those, or the unquantized"
        " checkpoint with --quantization."
    )


def _skipped(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """As in transformers, an entry is a pattern for a name's start, or the name's end."""
    entries = (
        settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ["lm_head"]
    )
    return tuple(rf"(?:{entry})(?:\.|$)|.*{re.escape(entry)}$" for entry in entries)


def _block_fp8(settings: Mapping[str, Any]) -> Published:
    for key, supported in (
        ("activation_scheme", ["dynamic"]),
        ("fmt", ["e4m3", "float8_e4m3fn"]),
        ("expert_dtype", ["fp8"]),
    ):
        if settings.get(key) and settings[key] not in supported:
            _refuse(f"fp8 with {key}={settings[key]}")
    block = settings.get("weight_block_size")
    if not block or block[1] not in _FP8_BLOCKS:
        _refuse(f"fp8 with weight_block_size={block}")
    scheme = replace(SCHEMES["fp8"], weight_block=block[1], activation_block=block[1])
    return Published(method="fp8", scheme=scheme, block_rows=block[0], ignored=_skipped(settings))


def _mxfp4(settings: Mapping[str, Any]) -> Published:
    experts = (r".*\.experts\.",)
    return Published(
        method="mxfp4", scheme=SCHEMES["mxfp4"], targets=experts, ignored=_skipped(settings)
    )


def _compressed_tensors(settings: Mapping[str, Any]) -> Published:
    def refuse(what: str) -> NoReturn:
        _refuse(f"compressed-tensors with {what}")

    def pattern(target: str) -> str:
        if target == "Linear":
            return ".*"
        return target[3:] if target.startswith("re:") else re.escape(target) + "$"

    for key in ("kv_cache_scheme", "transform_config"):
        if settings.get(key):
            refuse(f"a {key}")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse("a sparsity_config")
    groups = list((settings.get("config_groups") or {}).values())
    if len(groups) != 1:
        refuse(f"{len(groups)} config_groups")
    (group,) = groups
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if group.get("output_activations"):
        refuse("output_activations")
    if not all(part.get("symmetric", True) for part in (weights, inputs or {})):
        refuse("zero points (symmetric=false)")
    if weights.get("actorder") in (True, "group", "dynamic"):
        refuse(f"actorder={weights['actorder']}")
    if inputs and inputs.get("dynamic") is not True:
        refuse("static activation scales")

    def kind(part: Mapping[str, Any] | None) -> str:
        if not part:
            return "unquantized"
        return f"{part.get('type', 'int')}{part.get('num_bits', 8)} per {part.get('strategy')}"

    layout = group.get("format") or settings.get("format")
    block = weights.get("group_size") if weights.get("strategy") == "group" else 0
    match kind(weights), kind(inputs), layout:
        case "int8 per channel" | "int8 per tensor", "int8 per token", "int-quantized":
            scheme = replace(SCHEMES["int8"], name="w8a8_int8", max_rotation=1)
        case "float8 per channel" | "float8 per tensor", "float8 per token", "float-quantized":
            scheme = replace(SCHEMES["fp8"], name="w8a8_fp8", aliases=(), weight_block=0)
        case "int4 per group" | "int4 per channel", "unquantized", "pack-quantized":
            if block not in _GROUPS:
                refuse(f"group_size={block}")
            scheme = Scheme(name="w4a16", weight_format="int4", weight_block=block)
        case _:
            refuse(f"{kind(weights)} weights and {kind(inputs)} inputs, stored as {layout}")
    return Published(
        method="compressed-tensors",
        scheme=scheme,
        block_rows=0 if weights["strategy"] == "tensor" else 1,
        targets=tuple(map(pattern, group.get("targets") or ())),
        ignored=tuple(map(pattern, settings.get("ignore") or ())),
    )


_READERS = {"fp8": _block_fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors}
