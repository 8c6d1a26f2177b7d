import pytest

from samewise.contracts.dflash import DraftLayer, default_taps, read_draft_config
from samewise.contracts.errors import ConfigError
from tests.drafts import CONFIG, HIDDEN

TARGET = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": 100}


def test_default_taps_are_those_of_published_drafts():
    assert default_taps(36, 5) == [1, 9, 17, 25, 33]
    assert default_taps(32, 5) == [1, 8, 15, 22, 29]
    assert default_taps(36, 1) == [18]


def test_dflash_config_comes_before_the_top_level():
    nested = CONFIG["dflash_config"] | {"block_size": 9}
    config = read_draft_config(CONFIG | {"dflash_config": nested, "mask_token_id": 50}, TARGET)
    assert (config.block_size, config.mask_token) == (9, 4)


def test_is_causal_governs_a_draft_without_layer_types():
    assert read_draft_config(CONFIG, TARGET).layers == (DraftLayer(None, False),) * 2
    causal = read_draft_config(CONFIG | {"is_causal": True}, TARGET)
    assert causal.layers == (DraftLayer(None, True),) * 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2"),
        ({"architectures": ["Qwen3DSparkModel"]}, "DSpark"),
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "Laguna"),
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM"),
        ({"selector_rank": 8}, "DFlash2"),
        ({"dflash_config": {"dspark_heads": 2}}, "DSpark"),
        ({"dflash_config": {"projector_type": "domino"}}, "Domino"),
        ({"attention_sink_bias": True}, "MiMo"),
        ({"has_embed_tokens": True}, "Nemotron"),
        ({"hidden_act": "swigluoai"}, "swigluoai"),
        ({"speculators_model_type": "dflash"}, "Speculators"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"intermediate_size": None}, "missing .*intermediate_size"),
        ({"dflash_config": {"block_size": "16"}}, "not valid.*block_size"),
        ({"hidden_size": 80}, "hidden_size is 80"),
        ({"num_target_layers": 36}, "num_target_layers is 36"),
        ({"dflash_config": {"target_layer_ids": [2]}}, "target_layer_ids"),
        ({"dflash_config": {"target_layer_ids": [0], "mask_token_id": 100}}, "mask_token_id 100"),
    ],
)
def test_variants_and_misfits_are_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=named):
        read_draft_config(CONFIG | change, TARGET)
