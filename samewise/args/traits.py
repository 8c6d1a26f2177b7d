"""Facts about a model that rules ask for, read from its config whatever the family."""

from typing import Any

from samewise.args.context import ModelConfig
from samewise.contracts.capabilities import Feature


def stored_dtype(model: ModelConfig) -> str:
    raw = model.raw
    return model.config.get("dtype") or raw.get("dtype") or raw.get("torch_dtype") or ""


def has_windows(model: ModelConfig) -> bool:
    kinds = model.config.get("layer_types")
    return "sliding_attention" in kinds if kinds else bool(model.config.get("sliding_window"))


def is_latent(model: ModelConfig) -> bool:
    return bool(model.config.get("kv_lora_rank"))


def features(model: ModelConfig) -> frozenset[Feature]:
    present: dict[Feature, object] = {
        "windows": has_windows(model),
        "sinks": model.architecture.startswith("GptOss"),
        # Gemma 3 stores a cap and does not apply it.
        "soft caps": model.architecture.startswith("Gemma2")
        and model.config.get("attn_logit_softcapping"),
        "MLA": is_latent(model),
    }
    return frozenset(feature for feature, used in present.items() if used)


def head_sizes(model: ModelConfig) -> frozenset[int]:
    if is_latent(model):
        return frozenset()
    return frozenset(
        layer.get("head_dim") or layer["hidden_size"] // layer["num_attention_heads"]
        for layer in _layer_configs(model)
    )


def trained_context(model: ModelConfig) -> int:
    """YaRN extends the context past `max_position_embeddings` where that was left unscaled."""
    length = model.config["max_position_embeddings"]
    rope = model.config.get("rope_parameters") or {}
    if rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or length
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def tensor_parallel_sizes(model: ModelConfig) -> list[int]:
    """The rank counts that give each rank whole heads, and whole or replicated groups of them."""
    layers = _layer_configs(model)

    def counts(*keys: str) -> set[int]:
        return {layer[key] for layer in layers for key in keys if layer.get(key)}

    split = counts("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
    split |= counts("mamba_num_heads", "mamba_n_heads")
    shared = counts("n_groups", "mamba_n_groups")
    if not is_latent(model):
        shared |= counts("num_key_value_heads")
    return [
        size
        for size in range(1, min(split) + 1)
        if all(count % size == 0 for count in split)
        and all(count % size == 0 or size % count == 0 for count in shared)
    ]


def _layer_configs(model: ModelConfig) -> list[dict[str, Any]]:
    exceptions = (model.config.get("per_layer_config") or {}).values()
    return [model.config, *(model.config | changes for changes in exceptions)]
