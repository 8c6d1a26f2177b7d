"""A DFlash draft's config.json: what it means, and which variants are refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from samewise.contracts.errors import ConfigError

Config = Mapping[str, Any]

ARCHITECTURE = "DFlashDraftModel"
MUSE_GLIMMER = "MuseGlimmerAssistantModel"

# Several variants keep the plain architecture name, so they are known by a key as well.
_VARIANT_ARCHITECTURES = ("DFlash2", "DSpark", "Laguna", "LiLiCorr")
_VARIANT_KEYS = {
    "DFlash2": ("selector_rank", "conv_kernel_size"),
    "DSpark": ("markov_rank", "dspark_", "sample_from_anchor"),
    "MiMo": ("attention_sink_bias", "attention_value_scale"),
    "Nemotron 3.5": ("has_embed_tokens",),
    "altered-layer": ("use_gemma_norm", "rope_dim"),
    "Speculators": ("speculators_model_type", "aux_hidden_state_layer_ids"),
    "quantized": ("quantization_config",),
}
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Stated(msgspec.Struct):
    """The entries that every draft needs, with the format's defaults."""

    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    block_size: int = 16
    target_layer_ids: tuple[int, ...] = ()
    mask_token_id: int | None = None
    mask_token: str = "<|MASK|>"


@dataclass(frozen=True)
class DraftLayer:
    window: int | None
    causal: bool


@dataclass(frozen=True)
class DraftConfig:
    block_size: int  # the anchor and its proposals
    taps: tuple[int, ...]  # target layers whose outputs make the context
    mask_token: int | str  # an id, or a text to look up in the target's tokenizer
    layers: tuple[DraftLayer, ...]
    network: Config  # sizes, in the keys of a Qwen3 config


def read_draft_config(raw: Config, target: Config) -> DraftConfig:
    """From the draft's config.json, checked against the target's text config."""
    text = {**raw, **(raw.get("text_config") or {})}
    settings = _without_nulls(text) | _without_nulls(raw.get("dflash_config") or {})
    architecture = (raw.get("architectures") or ["(none)"])[0]
    _refuse_variants(architecture, settings)
    try:
        stated = msgspec.convert(settings, _Stated)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The draft's config.json is not valid: {error}.") from None

    target_depth, depth = target["num_hidden_layers"], stated.num_hidden_layers
    config = DraftConfig(
        block_size=stated.block_size,
        taps=stated.target_layer_ids or tuple(default_taps(target_depth, depth)),
        mask_token=stated.mask_token if stated.mask_token_id is None else stated.mask_token_id,
        layers=_layers(settings, architecture == MUSE_GLIMMER),
        network=_network(settings),
    )
    _check_fit(config, settings, target)
    return config


def default_taps(target_depth: int, depth: int) -> list[int]:
    if depth == 1:
        return [target_depth // 2]
    return [round(1 + i * (target_depth - 4) / (depth - 1)) for i in range(depth)]


def _without_nulls(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _refuse_variants(architecture: str, settings: Config) -> None:
    signs = [(name, architecture) for name in _VARIANT_ARCHITECTURES if name in architecture]
    for name, keys in _VARIANT_KEYS.items():
        signs += [(name, key) for key in settings if key.startswith(keys) and settings[key]]
    if settings.get("projector_type") == "domino":
        signs.append(("Domino", "projector_type"))
    if settings.get("hidden_act", "silu") != "silu":
        signs.append(("altered-layer", f"hidden_act = {settings['hidden_act']}"))
    if signs:
        name, sign = signs[0]
        raise ConfigError(
            f"The draft is a {name} variant of DFlash (its config has {sign}), which samewise "
            f"does not implement. Use a plain {ARCHITECTURE}, or make one with train-draft."
        )
    if architecture not in (ARCHITECTURE, MUSE_GLIMMER):
        raise ConfigError(
            f"The draft's architecture is {architecture}. --speculative-draft-model-path takes "
            f"a {ARCHITECTURE} or a {MUSE_GLIMMER}."
        )


def _layers(settings: Config, muse_glimmer: bool) -> tuple[DraftLayer, ...]:
    depth = settings["num_hidden_layers"]
    sliding = muse_glimmer or settings.get("use_swa")
    kinds = settings.get("layer_types") or [f"{'sliding' if sliding else 'full'}_attention"] * depth
    causal = settings.get("is_causal", settings.get("causal", False if muse_glimmer else None))
    window = settings.get("sliding_window", settings.get("swa_window_size"))
    if len(kinds) != depth or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ConfigError(
            f"The draft's layer_types must give full_attention or sliding_attention for each of "
            f"its {depth} layers, not {kinds}."
        )
    if "sliding_attention" in kinds and not window:
        raise ConfigError("The draft has sliding_attention layers but no sliding_window.")
    return tuple(
        DraftLayer(window if slides else None, slides if causal is None else bool(causal))
        for slides in (kind == "sliding_attention" for kind in kinds)
    )


def _network(settings: Config) -> Config:
    heads = settings["num_attention_heads"]
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    defaults = {"num_key_value_heads": heads, "rms_norm_eps": 1e-6, "attention_bias": False}
    rope_defaults = {
        "rope_theta": settings.get("rope_theta", 10000.0),
        "rope_type": rope.get("type", "default"),
    }
    return {**defaults, **settings, "rope_parameters": rope_defaults | rope}


def _check_fit(config: DraftConfig, settings: Config, target: Config) -> None:
    depth, vocab_size = target["num_hidden_layers"], target["vocab_size"]
    faults = [
        f"its {key} is {settings[key]}, and the target's is {theirs}"
        for key, theirs in (
            ("hidden_size", target["hidden_size"]),
            ("num_target_layers", depth),
            ("vocab_size", vocab_size),
        )
        if settings.get(key, theirs) != theirs
    ]
    if not all(0 <= tap < depth for tap in config.taps):
        faults.append(f"its target_layer_ids {list(config.taps)} are not all of {depth} layers")
    if isinstance(config.mask_token, int) and not 0 <= config.mask_token < vocab_size:
        faults.append(f"its mask_token_id {config.mask_token} is outside {vocab_size} tokens")
    if config.block_size < 2:
        faults.append(f"its block_size {config.block_size} leaves no room for a proposal")
    if faults:
        raise ConfigError(
            f"The draft does not fit this model: {'; '.join(faults)}. "
            "Use a draft that was trained for it, or make one with train-draft."
        )
