"""What the rules choose for each model on each simulated platform, and what they refuse."""

import json
import re
from typing import get_args

import pytest
from msgspec.structs import replace

from samewise.args import parsers
from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import assume_platform
from samewise.engine.replies import REASONING_FORMATS, TOOL_FORMATS

FAST = {"enable_deterministic_inference": False}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DRAFT = {
    "architectures": ["DFlashDraftModel"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dflash_config": {"block_size": 10, "mask_token_id": 4},
}


def chosen(context, *names):
    return tuple(getattr(context.args, name) for name in names)


def refused(message):
    return pytest.raises(ConfigError, match=".*".join(map(re.escape, message.split(" ... "))))


@pytest.fixture
def draft(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DRAFT))
    return tmp_path


def test_every_default_on_a_cpu(resolved):
    context = resolved(on=replace(assume_platform("cpu"), cores=6))
    ruled = {
        name: (getattr(context.args, name), source)
        for name, source in context.sources.items()
        if source not in ("user", "default")
    }
    assert ruled == {
        "tokenizer_path": (context.model.folder, "tokenizer_of_model"),
        "context_length": (2048, "trained_context"),
        "dtype": ("bfloat16", "checkpoint_dtype"),
        "kv_cache_dtype": ("bfloat16", "same_as_dtype"),
        "served_model_name": (context.args.model_path, "model_path"),
        "tool_call_parser": (None, "tool_markers_in_template"),
        "reasoning_parser": (None, "reasoning_markers_in_template"),
        "mem_fraction_static": (0.8, "device_budgets"),
        "max_running_requests": (256, "device_budgets"),
        "chunked_prefill_size": (512, "device_budgets"),
        "page_size": (16, "default_page"),
        "disable_overlap_schedule": (True, "device_budgets"),
        "device": ("cpu", "detected_device"),
        "attention_backend": ("cpu", "capable_backend"),
        "enable_deterministic_inference": (True, "deterministic_by_default"),
        "threads": (6, "usable_cores"),
        "mamba_radix_cache_strategy": ("extra_buffer", "room_for_snapshots"),
        "speculative_algorithm": ("NGRAM", "available_drafter"),
        "speculative_num_draft_tokens": (16, "draft_block_size"),
    }


@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 120])
def test_each_sm(resolved, sm):
    names = ("attention_backend", "dtype", "enable_deterministic_inference")
    dtype = "float16" if sm == 75 else "bfloat16"
    context = resolved(on=f"sm{sm}")
    assert chosen(context, *names) == ("triton", dtype, True)
    assert chosen(context, "device", "disable_overlap_schedule") == ("cuda", False)
    assert chosen(resolved(on=f"sm{sm}", **FAST), *names) == ("flashinfer", dtype, False)


@pytest.mark.parametrize(
    ("family", "on", "flags", "backend", "dtype"),
    [
        ("Gemma2", "sm75", {}, "triton", "float32"),
        ("Gemma3", "sm75", FAST, "triton", "float32"),
        ("Gemma4", "sm75", {}, "triton", "float32"),
        ("Gemma3", "sm80", FAST, "flashinfer", "bfloat16"),
        ("Gemma3", "cpu", {}, "cpu", "bfloat16"),
        ("GptOss", "sm90", FAST, "triton", "bfloat16"),
        ("GptOss", "sm75", {}, "triton", "float32"),
        ("DeepseekV3", "sm90", {}, "triton", "bfloat16"),
        ("DeepseekV3", "sm100", FAST, "flashinfer", "bfloat16"),
        ("Qwen3_5", "sm120", {}, "triton", "bfloat16"),
        ("Llama", "sm90", FAST | {"dtype": "float32"}, "triton", "float32"),
        ("Llama", "sm90", {"device": "cpu"}, "cpu", "bfloat16"),
        ("Llama", "sm75", {"attention_backend": "cpu"}, "cpu", "bfloat16"),
        ("Llama", "sm70", {"attention_backend": "reference"}, "reference", "float16"),
        ("Llama", "cpu", FAST, "cpu", "bfloat16"),
    ],
)
def test_back_end_and_dtype(resolved, family, on, flags, backend, dtype):
    assert chosen(resolved(family, on, **flags), "attention_backend", "dtype") == (backend, dtype)


@pytest.mark.parametrize(
    ("family", "stored", "on", "dtype"),
    [
        ("Llama", "float32", "cpu", "float32"),
        ("Llama", "float16", "cpu", "bfloat16"),
        ("Llama", "float16", "sm90", "float16"),
        ("Llama", "float32", "sm90", "bfloat16"),
        ("Gemma2", "float16", "sm90", "bfloat16"),
    ],
)
def test_dtype_follows_the_checkpoint(model, resolved, family, stored, on, dtype):
    assert resolved(model(family, dtype=stored), on).args.dtype == dtype


def test_head_size_and_packages_steer_selection(model, resolved):
    odd = model(head_dim=96)
    assert resolved(odd, "sm90", **FAST).args.attention_backend == "triton"
    with refused("flashinfer ... head size of 96 ... triton"):
        resolved(odd, "sm90", attention_backend="flashinfer")
    gpu = assume_platform("sm90")
    without = replace(gpu, packages=frozenset({"triton"}))
    assert resolved(on=without, **FAST).args.attention_backend == "triton"
    with refused("pip install 'samewise[flashinfer]'"):
        resolved(on=without, attention_backend="flashinfer")
    with refused("pip install 'samewise[triton]'"):
        resolved(on=replace(gpu, packages=frozenset()))


def test_triton_runs_on_a_cpu_only_under_its_interpreter(resolved):
    host = replace(assume_platform("cpu"), packages=frozenset({"triton"}))
    resolved(on=replace(host, interprets_triton=True), attention_backend="triton")
    with refused("triton ... runs on cuda"):
        resolved(on=replace(host, interprets_triton=False), attention_backend="triton")


@pytest.mark.parametrize(("backend", "on"), [("flashinfer", "sm90"), ("reference", "cpu")])
def test_a_back_end_that_is_not_invariant_turns_determinism_off(resolved, backend, on):
    context = resolved(on=on, attention_backend=backend)
    assert chosen(context, "enable_deterministic_inference", "speculative_algorithm") == (
        False,
        "NONE",
    )
    assert context.sources["enable_deterministic_inference"] == "backend_not_invariant"
    with refused(f"--enable-deterministic-inference ... --attention-backend {backend}"):
        resolved(on=on, attention_backend=backend, enable_deterministic_inference=True)


@pytest.mark.parametrize(
    ("family", "on", "flags", "message"),
    [
        ("Llama", "cpu", {"device": "cuda"}, "--device cuda ... no GPU"),
        ("Llama", "cpu", {"dtype": "float16"}, "--dtype bfloat16 or float32"),
        ("Llama", "sm75", {"dtype": "bfloat16"}, "--dtype bfloat16 needs SM 80"),
        ("Llama", "sm70", {}, "needs SM 75 ... reference"),
        ("Llama", "sm90", {"device": "cuda", "attention_backend": "cpu"}, "runs on cpu"),
        ("Llama", "cpu", {"kv_cache_dtype": "float32"}, "--kv-cache-dtype float32 ... --dtype"),
        ("Llama", "cpu", {"context_length": 4096}, "--context-length 4096 ... 2048"),
        ("Llama", "cpu", {"chunked_prefill_size": 0}, "--chunked-prefill-size must be"),
        ("Llama", "cpu", {"speculative_algorithm": "DFLASH"}, "--speculative-draft-model-path"),
        ("Llama", "cpu", {"quantization": "awq"}, "'awq' ... int8"),
        ("Llama", "cpu", {"quantization_rules": "*=int3"}, "--quantization-rules ... 'int3'"),
        ("Llama", "cpu", {"chat_template": "chatml"}, "--chat-template must be a Jinja file"),
        ("Llama", "cpu", {"tp_size": 3}, "--tp-size 3 ... 1, 2, 4, 8, 16, 32"),
        ("Qwen3_5", "cpu", {"tp_size": 32}, "--tp-size 32 ... 1, 2, 4, 8, 16"),
        ("Llama", "sm90", {"tp_size": 16}, "needs 16 GPUs ... has 8"),
        ("Llama", "cpu", {"tp_size": 4, "nnodes": 3}, "multiple of --nnodes 3"),
        ("Llama", "cpu", {"tp_size": 2, "nnodes": 2}, "--dist-init-addr ... HOST:PORT"),
        ("Llama", "cpu", {"node_rank": 1}, "--node-rank 1 must be below --nnodes 1"),
        ("Gemma3", "sm90", {"dtype": "float16"}, "overflows in --dtype float16"),
        ("GptOss", "sm90", {"attention_backend": "flashinfer"}, "flashinfer ... sinks ... triton"),
    ],
)
def test_refusals_name_the_flags(resolved, family, on, flags, message):
    with refused(message):
        resolved(family, on, **flags)


def test_ranks_split_or_replicate_kv_heads(model, resolved):
    folder = model(hidden_size=768, num_attention_heads=12, num_key_value_heads=3)
    assert resolved(folder, tp_size=6).args.tp_size == 6
    with refused("These sizes do: 1, 3, 6, 12"):
        resolved(folder, tp_size=2)


def test_context_length(model, resolved):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    context = resolved(
        model("Qwen3", rope_theta=1e6),
        json_model_override_args={"rope_scaling": yarn},
        chunked_prefill_size=-1,
    )
    assert chosen(context, "context_length", "chunked_prefill_size") == (131072, 131072)
    assert context.model.config["rope_parameters"] == yarn | {"rope_theta": 1e6}


@pytest.mark.parametrize(
    ("flags", "strategy"),
    [
        ({}, "extra_buffer"),
        ({"mamba_radix_cache_strategy": "auto"}, "extra_buffer"),
        ({"mamba_radix_cache_strategy": "no_buffer"}, "no_buffer"),
        ({"disable_radix_cache": True}, "no_buffer"),
        ({"max_mamba_cache_size": 1}, "no_buffer"),
    ],
)
@pytest.mark.parametrize("on", ["cpu", "sm90"])
def test_mamba_strategy(resolved, on, flags, strategy):
    context = resolved("Qwen3_5", on, **flags)
    assert chosen(context, "mamba_radix_cache_strategy", "page_size") == (strategy, 16)


@pytest.mark.parametrize(
    ("flags", "with_draft", "expected"),
    [
        ({}, False, ("NGRAM", 16)),
        (FAST, False, ("NONE", 1)),
        (FAST | {"speculative_algorithm": "NGRAM"}, False, ("NGRAM", 16)),
        ({}, True, ("DFLASH", 10)),
        (FAST, True, ("DFLASH", 10)),
        ({"speculative_num_draft_tokens": 4}, True, ("DFLASH", 4)),
        ({"speculative_algorithm": "NONE"}, True, ("NONE", 1)),
    ],
)
def test_speculation(resolved, draft, flags, with_draft, expected):
    context = resolved(speculative_draft_model_path=draft if with_draft else None, **flags)
    assert chosen(context, "speculative_algorithm", "speculative_num_draft_tokens") == expected
    assert (context.draft is not None) == (expected[0] == "DFLASH")


def test_a_block_longer_than_a_step_can_verify_is_cut(resolved, draft):
    (draft / "config.json").write_text(json.dumps(DRAFT | {"dflash_config": {"block_size": 128}}))
    assert resolved(speculative_draft_model_path=draft).args.speculative_num_draft_tokens == 64


def test_a_draft_is_checked_before_any_weight_loads(resolved, draft):
    with refused("--speculative-algorithm NGRAM ... --speculative-draft-model-path"):
        resolved(speculative_draft_model_path=draft, speculative_algorithm="NGRAM")
    with refused("does not fit ... hidden_size"):
        resolved("GptOss", speculative_draft_model_path=draft)


def test_published_quantization(model, resolved):
    folder = model("Qwen3", quantization_config=FP8)
    context = resolved(folder)
    assert (context.args.quantization, context.sources["quantization"]) == (
        "fp8",
        "published_quantization",
    )
    assert resolved(folder, quantization="block_fp8").sources["quantization"] == "user"
    with refused("--quantization int4 ... already, as fp8"):
        resolved(folder, quantization="int4")
    with refused("awq"):
        resolved(model(quantization_config={"quant_method": "awq"}))
    assert resolved(quantization="none").args.quantization is None


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages }}", (None, None)),
        ("<tool_call>{...}</tool_call> <think>", ("qwen", "qwen3")),
        ("<tool_call><function=f>", ("qwen3_coder", None)),
        ("<tool_call>f<arg_key>", ("glm", None)),
        ("<|channel|>analysis", ("gpt-oss", "gpt-oss")),
        ("<|channel>thought <|tool_call>", ("gemma4", "gemma4")),
        ("[TOOL_CALLS] [THINK]", ("mistral", "mistral")),
        ("Environment: ipython", ("llama3", None)),
    ],
)
@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.jinja", "own.jinja"])
def test_parsers_follow_the_chat_template(model, resolved, place, template, expected):
    folder = model()
    text = json.dumps({"chat_template": template}) if place.endswith(".json") else template
    (folder / place).write_text(text)
    own = folder / place if place == "own.jinja" else None
    names = ("tool_call_parser", "reasoning_parser")
    assert chosen(resolved(folder, chat_template=own), *names) == expected
    assert chosen(resolved(folder, **dict.fromkeys(names, "none")), *names) == (None, None)


def test_lfm2_has_its_own_tool_parser(resolved):
    assert resolved("Lfm2").args.tool_call_parser == "lfm2"


def test_every_parser_that_can_be_named_exists():
    assert {*get_args(parsers.ToolCallParser)} == {"none", *TOOL_FORMATS}
    assert {*get_args(parsers.ReasoningParser)} == {"none", *REASONING_FORMATS}
