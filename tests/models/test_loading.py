"""What the loader accepts, skips and refuses."""

import json
import math
import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file

from samewise.args import ServerArgs, resolve
from samewise.contracts.errors import ConfigError
from samewise.models import list_modules, loader, tensors
from tests.checkpoints import RECIPES, tiny_checkpoint, transformers_model, transformers_scores
from tests.harness import random_tokens
from tests.published import read_tensors
from tests.stepping import executor_for, run, scoring, segment

TOKENS = random_tokens(25, seed=0)
UNSCALED_FP8 = torch.ones(108, 72).to(torch.float8_e4m3fn)


def logprobs(folder, **flags):
    executor = executor_for(
        folder, attention_backend="reference", dtype="float32", threads=1, **flags
    )
    return run(executor, segment(TOKENS, picks=scoring(TOKENS))).logprobs


def assert_like_transformers(folder):
    assert logprobs(folder) == pytest.approx(transformers_scores(folder, TOKENS), abs=1e-3)


def weights_of(family):
    return read_tensors(tiny_checkpoint(family))


def altered(folder, family, weights=None, **config):
    """A copy of a checkpoint in one file, with some tensors replaced or (given None) removed."""
    kept = {
        n: t.clone() for n, t in (weights_of(family) | (weights or {})).items() if t is not None
    }
    save_file(kept, folder / "model.safetensors")
    original = json.loads((tiny_checkpoint(family) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(original | config))
    return folder


@pytest.mark.parametrize(
    ("family", "name", "tensor", "message"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", None, "is missing"),
        ("llama", "model.norm.weight", None, "is missing"),
        ("qwen3", "lm_head.weight", None, "is missing"),
        ("qwen3_moe", "model.layers.1.mlp.experts.4.down_proj.weight", None, "is missing"),
        ("llama", "model.layers.0.self_attn.q_proj.bias", torch.ones(144), "Unexpected"),
        ("llama", "model.layers.2.input_layernorm.weight", torch.ones(72), "Unexpected"),
        ("deepseek_v3", "model.layers.3.enorm.weight", torch.ones(72), "Unexpected"),
        ("llama", "model.embed_tokens.weight", torch.ones(262, 72), r"shape \[262, 72\]"),
        ("llama", "model.layers.0.mlp.up_proj.weight", torch.ones(108, 72).char(), "torch.int8"),
        ("llama", "model.layers.0.mlp.up_proj.weight", UNSCALED_FP8, "no quantization_config"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, family, name, tensor, message):
    with pytest.raises(ConfigError, match=message) as error:
        logprobs(altered(tmp_path, family, {name: tensor}))
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("family", "key", "value", "named"),
    [
        ("llama", "rope_parameters", {"rope_type": "dynamic", "factor": 2.0}, "dynamic"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("llama", "hidden_act", "gelu", "hidden_act"),
        ("llama", "is_causal", False, "is_causal"),
        ("qwen3", "layer_types", ["full_attention", "chunked_attention"], "chunked_attention"),
        ("mistral", "per_layer_config", {"1": {"sliding_window": 5}}, "per_layer_config"),
        ("gemma3", "use_bidirectional_attention", True, "use_bidirectional_attention"),
        ("gemma4", "use_bidirectional_attention", "all", "is_causal|use_bidirectional_attention"),
        ("deepseek_v2", "norm_topk_prob", True, "norm_topk_prob"),
        ("deepseek_v3", "scoring_func", "softmax", "scoring_func"),
        ("nemotron_h", "sliding_window", 8, "sliding_window"),
        ("gpt_oss", "swiglu_alpha", 1.0, "swiglu_alpha"),
        ("mistral", "architectures", ["LlamaForCausalLM"], r"model_type \(mistral\)"),
    ],
)
def test_an_unimplemented_setting_is_refused_by_name(tmp_path, family, key, value, named):
    with pytest.raises(ConfigError, match=named):
        logprobs(altered(tmp_path, family, **{key: value}))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("qwen3_5_vision", "mtp.layers.0.input_layernorm.weight"),
        ("deepseek_v3", "model.layers.2.enorm.weight"),
        ("glm4_moe", "model.layers.2.enorm.weight"),
        ("gemma4", "model.layers.3.self_attn.k_norm.weight"),
    ],
)
def test_published_extras_are_skipped(tmp_path, family, name):
    folder = altered(tmp_path, family, {name: torch.ones(3)})
    assert logprobs(folder) == logprobs(tiny_checkpoint(family))


OLD_ROPE = {"rope_parameters": None, "rope_theta": 500}
OLD_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "beta_fast": 32}
PUBLISHED_SPELLINGS = {
    "deepseek_v2": OLD_ROPE
    | {"rope_scaling": OLD_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "qwen2": OLD_ROPE | {"rope_scaling": OLD_YARN, "sliding_window": 5, "layer_types": None},
    "glm4_moe": OLD_ROPE | {"rope_scaling": None, "partial_rotary_factor": 0.25},
    "minimax_m2": OLD_ROPE | {"rotary_dim": 12, "use_mtp": True, "qk_norm_type": "per_layer"},
    "gemma3": OLD_ROPE
    | {"rope_local_base_freq": 40, "sliding_window_pattern": 2, "layer_types": None},
    "lfm2": OLD_ROPE | {"intermediate_size": 1, "block_ff_dim": 108, "layer_types": None},
    "granite": OLD_ROPE | {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention", "moe"],
        "time_step_limit": [0.0, math.inf],
    },
}


@pytest.mark.parametrize("family", PUBLISHED_SPELLINGS)
def test_configs_as_publishers_spell_them(tmp_path, family):
    """Most were saved by transformers 4, whose keys differ from those of the tiny checkpoints."""
    assert_like_transformers(altered(tmp_path, family, **PUBLISHED_SPELLINGS[family]))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_head_beside_a_tied_table_is_treated_as_in_transformers(tmp_path, factor):
    head = weights_of("llama")["model.embed_tokens.weight"] * factor
    assert_like_transformers(altered(tmp_path, "llama", {"lm_head.weight": head}))


def test_a_tied_table_may_be_stored_as_the_head_alone(tmp_path):
    name = "model.embed_tokens.weight"
    folder = altered(tmp_path, "llama", {"lm_head.weight": weights_of("llama")[name], name: None})
    assert logprobs(folder) == logprobs(tiny_checkpoint("llama"))


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-9])]
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "copy")
    shard = max(folder.glob("*.safetensors"))
    damage(shard)
    with pytest.raises(ConfigError, match=shard.name):
        logprobs(folder)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_reading_in_small_pieces_changes_nothing(monkeypatch, family):
    whole = logprobs(tiny_checkpoint(family))
    monkeypatch.setattr(loader, "PIECE_ELEMENTS", 2000)
    monkeypatch.setattr(tensors, "MAPPED_BYTES", 20_000)
    assert logprobs(tiny_checkpoint(family)) == whole


def test_no_file_stays_mapped(tmp_path):
    folder = altered(tmp_path, "qwen2")
    executor = executor_for(folder, attention_backend="reference", dtype="float32")
    assert not [m.path for m in psutil.Process().memory_maps() if str(folder) in m.path]
    executor.close()


@pytest.mark.parametrize("family", [name for name in RECIPES if "vision" not in name])
def test_modules_are_transformers_matrices_each_once(family):
    folder = tiny_checkpoint(family)
    modules = list_modules(resolve(ServerArgs(model_path=str(folder))).model)
    matrices = [
        parameter
        for name, parameter in transformers_model(folder).named_parameters()
        if parameter.ndim > 1 and not name.endswith(("bias", "conv.weight", "conv1d.weight"))
    ]
    assert sorted(math.prod(m.shape) for m in modules) == sorted(m.numel() for m in matrices)


@pytest.mark.parametrize("family", RECIPES)
def test_random_weights_need_only_the_config(tmp_path, family):
    shutil.copy(tiny_checkpoint(family) / "config.json", tmp_path)
    assert all(-20 < logprob < 0 for logprob in logprobs(tmp_path, load_format="dummy"))
