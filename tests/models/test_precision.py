"""The plan, and models that are quantized as they load."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from samewise.args import ServerArgs, resolve
from samewise.cli import main
from samewise.contracts.errors import ConfigError
from samewise.contracts.schemes import SCHEMES
from samewise.executor.start import open_ops
from samewise.models import list_modules, load_model
from samewise.models.precision import Precision
from samewise.models.tensors import Checkpoint
from tests.checkpoints import RECIPES, tiny_checkpoint, transformers_scores
from tests.harness import Rig, drafting, job, random_tokens
from tests.models.test_sharding import TOKENS, run_ranks
from tests.published import BLOCKY

MIXED = "*.experts.*=int4,*.self_attn.*=W8A8,lm_head=none"
MEAN_ERRORS = {"int8": 0.05, "int4": 0.4, "fp8": 0.2, "mxfp8": 0.2, "mxfp4": 0.5}


def experts_checkpoint():
    """A dense layer and one of experts, with the head tied to the embedding."""
    return tiny_checkpoint(
        "qwen3_moe", **BLOCKY, moe_intermediate_size=64, tie_word_embeddings=True
    )


def plan_of(folder, **flags):
    context = resolve(ServerArgs(model_path=str(folder), device="cpu", **flags))
    plan = Precision(context, list_modules(context.model))
    return {module.name: scheme and scheme.name for module, scheme in plan.schemes.items()}


def test_nothing_is_quantized_unless_asked():
    assert set(plan_of(experts_checkpoint()).values()) == {None}


def test_four_bits_spare_the_head_the_values_and_the_router():
    plan = plan_of(experts_checkpoint(), quantization="w4a8")
    assert {name: scheme for name, scheme in plan.items() if scheme != "int4"} == {
        "lm_head": "int8",
        "model.layers.0.self_attn.v_proj": "int8",
        "model.layers.1.self_attn.v_proj": "int8",
        "model.layers.1.mlp.gate": None,
    }


def test_the_first_matching_rule_wins_over_the_flag():
    rules = f"*.0.self_attn.q_proj=mxfp8, {MIXED}"
    plan = plan_of(experts_checkpoint(), quantization="fp8", quantization_rules=rules)
    assert plan["model.layers.0.self_attn.q_proj"] == "mxfp8"
    assert plan["model.layers.1.self_attn.q_proj"] == "int8"
    assert plan["model.layers.1.mlp.experts.down_proj"] == "int4"
    assert plan["model.layers.0.mlp.down_proj"] == "fp8"
    assert plan["lm_head"] is None


def test_a_multimodal_checkpoint_names_its_plain_modules_in_its_own_way():
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    ignored = [f"model.language_model.layers.{i}.mlp.down_proj" for i in (0, 1)]  # 108 channels
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ignored}
    settings["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    overrides = {
        "quantization_config": settings,
        "text_config": {"hidden_size": 96, "head_dim": 32},
    }
    plan = plan_of(tiny_checkpoint("gemma3_vision"), json_model_override_args=json.dumps(overrides))
    assert plan["model.layers.1.mlp.up_proj"] == "w4a16"
    assert plan["model.layers.1.mlp.down_proj"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantization": "int3"}, "Unknown quantization scheme 'int3'"),
        ({"quantization_rules": "lm_head=int3"}, "'lm_head'.*'int3'"),
        ({"quantization_rules": "int8"}, "not PATTERN=SCHEME"),
        ({"quantization_rules": "*.attn.*=int8"}, r"'\*.attn.\*' matches no module.*self_attn"),
        ({"quantization_rules": "*=int8,lm_head=none"}, "'lm_head' has no effect"),
        ({"quantization_rules": "*.mlp.gate=int8"}, "stay unquantized, such as .*mlp.gate"),
        (
            {"quantization_rules": "*.up_proj=int8"},
            "0.mlp.gate_proj and .*0.mlp.up_proj run as one",
        ),
        ({"quantization": "int4"}, "q_proj has 72 input channels, but int4 needs a multiple of 32"),
        ({"quantization_rules": "*.experts.down*=mxfp8"}, "experts.down_proj has 44 input"),
    ],
)
def test_a_bad_plan_is_refused_before_any_matrix_is_read(monkeypatch, flags, message):
    read = Checkpoint.read

    def read_vectors(self, name, shape, index=()):
        assert len(shape) == 1
        return read(self, name, shape, index)

    monkeypatch.setattr(Checkpoint, "read", read_vectors)
    with pytest.raises(ConfigError, match=message):
        Rig(tiny_checkpoint("qwen3_moe"), **flags)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_config_shows_the_bytes_that_loading_takes(monkeypatch, scheme):
    folder, packed = str(experts_checkpoint()), []
    flags = {"quantization": scheme, "attention_backend": "reference", "dtype": "float32"}
    context = resolve(ServerArgs(model_path=folder, **flags))
    ops = open_ops(context)
    monkeypatch.setattr(
        ops, "pack", lambda weight, *_: packed.extend([weight.values, weight.scales])
    )
    load_model(context, ops)
    command = ["config", "--model", folder, "--quantization", scheme, "--dtype", "float32"]
    plan = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)["quantization_plan"]
    assert plan["value"]["bytes"] == sum(part.nbytes for part in packed if part is not None)
    assert "model.layers.*.mlp.experts.down_proj" in CliRunner().invoke(main, command).stdout


def mean_error(folder, logprobs):
    return np.abs(np.subtract(logprobs, transformers_scores(folder, TOKENS))).mean()


def served_error(rig, original=None):
    answer = rig.alone(job(TOKENS, score_from=1, max_new_tokens=0))
    logprobs = [each.value for each in answer.prompt_logprobs]
    return mean_error(original or rig.context.model.folder, logprobs)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_two_ranks_quantize_their_shares(scheme):
    folder = experts_checkpoint()
    error = mean_error(folder, run_ranks(folder, 2, quantization=scheme)[0])
    assert 1e-3 < error < MEAN_ERRORS[scheme]


@pytest.mark.slow
@pytest.mark.parametrize("family", RECIPES)
def test_every_family_runs_in_int8_at_awkward_widths(family):
    rig = Rig(tiny_checkpoint(family), quantization="int8", max_total_tokens=64, threads=1)
    assert 1e-4 < served_error(rig) < 0.15


@pytest.mark.parametrize(
    "flags",
    [
        *({"quantization": scheme} for scheme in SCHEMES),
        {"quantization_rules": MIXED},
        {"kv_cache_dtype": "fp8_e4m3"},
        {"quantization": "int8", "kv_cache_dtype": "fp8_e4m3"},
    ],
    ids=lambda flags: "+".join(flags.values()),
)
def test_the_promise(flags):
    def start(threads):
        sizes = {"max_total_tokens": 1024, "max_running_requests": 4, "threads": threads}
        drafts = {"speculative_algorithm": "NGRAM"}
        return Rig(experts_checkpoint(), dtype="bfloat16", **sizes, **drafts, **flags)

    rig = start(threads=1)
    assert served_error(rig) < MEAN_ERRORS.get(flags.get("quantization"), 0.4) + 0.1
    prompts = [random_tokens(9, seed) * count for seed, count in ((1, 1), (2, 3), (3, 5))]
    jobs = [job(prompt, max_new_tokens=40, temperature=0.7, top_k=2, seed=5) for prompt in prompts]
    jobs.append(job([*range(5, 261), 5], max_new_tokens=8))  # any token has a draft to look up
    alone = [rig.alone(each) for each in jobs]

    rig = start(threads=3)
    assert rig.run(*jobs) == alone
    cached = rig.run(*(drafting(each, 3) for each in jobs))
    assert cached == alone
    assert all(answer.finish.cached_tokens for answer in cached)
    assert any(answer.finish.proposed_drafts for answer in cached)
    squeezed = rig.restart(layout={"pages": 8}, chunked_prefill_size=7).run(*jobs[:3])
    assert squeezed == alone[:3]
    assert any(answer.finish.preemptions for answer in squeezed)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("hidden", "heads", "width"), [(576, 9, 1536), (960, 15, 2560)])
def test_every_scheme_loads_both_widths_of_smollm2(scheme, hidden, heads, width):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": width}
    shape |= {"num_key_value_heads": heads // 3, "head_dim": 64, "num_hidden_layers": 1}
    folder = tiny_checkpoint("llama", **shape)
    rig = Rig(folder, quantization=scheme, dtype="bfloat16", max_total_tokens=64, threads=1)
    assert 1e-3 < served_error(rig) < MEAN_ERRORS[scheme]
