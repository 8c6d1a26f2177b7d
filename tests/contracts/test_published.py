"""What a `quantization_config` is taken for, and what is refused."""

import pytest

from samewise.contracts.errors import ConfigError
from samewise.contracts.published import read_published

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CHANNELS = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
TOKENS = CHANNELS | {"strategy": "token", "dynamic": True}
GROUPS = CHANNELS | {"num_bits": 4, "strategy": "group", "group_size": 128}


def compressed(weights, inputs=None, layout="pack-quantized", **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    groups = {"config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", "format": layout} | groups | settings


def test_a_plain_checkpoint_is_not_quantized():
    assert read_published({"quantization_config": None}) is None


def test_a_multimodal_checkpoint_may_keep_the_settings_with_its_text_model():
    published = read_published({"text_config": {"quantization_config": FP8}})
    assert (published.scheme.name, published.block_rows) == ("fp8", 128)


@pytest.mark.parametrize("spelling", ["e4m3", "float8_e4m3fn"])
def test_both_names_of_the_fp8_format(spelling):
    assert read_published({"quantization_config": FP8 | {"fmt": spelling}}).scheme.name == "fp8"


def test_skipped_modules_end_at_a_dot():
    settings = FP8 | {"modules_to_not_convert": ["model.layers.1", "o_proj"]}
    covers = read_published({"quantization_config": settings}).covers
    assert covers("model.layers.11.mlp.up_proj")
    assert not covers("model.layers.1.mlp.up_proj")
    assert not covers("model.layers.2.self_attn.o_proj")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4}, "an unnamed method"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme=static"),
        (FP8 | {"weight_block_size": None}, "weight_block_size=None"),
        (FP8 | {"fmt": "e5m2"}, "fmt=e5m2"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype=fp4"),
        (compressed(GROUPS | {"symmetric": False}), "zero points"),
        (compressed(GROUPS | {"actorder": "group"}), "actorder=group"),
        (compressed(GROUPS | {"group_size": 48}), "group_size=48"),
        (compressed(GROUPS | {"type": "float"}), "float4 per group"),
        (compressed(GROUPS, TOKENS), "int4 per group weights and int8 per token inputs"),
        (compressed(GROUPS, layout="marlin-24"), "marlin-24"),
        (compressed(GROUPS, kv_cache_scheme=CHANNELS), "kv_cache_scheme"),
        (compressed(GROUPS, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(GROUPS, config_groups={}), "0 config_groups"),
        (compressed(CHANNELS, TOKENS | {"dynamic": False}, "int-quantized"), "static activation"),
    ],
)
def test_other_formats_are_refused_by_name(settings, named):
    with pytest.raises(ConfigError, match=named):
        read_published({"quantization_config": settings})
