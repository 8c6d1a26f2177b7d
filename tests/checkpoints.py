"""Tiny random checkpoints that transformers builds and saves, one for each row of `RECIPES`.

Sizes are no multiple of any tile, two ranks can share every count, and no norm weight or bias is
left at its neutral value. Each folder has a byte-level tokenizer with a chat template.
"""

import copy
import getpass
import hashlib
import inspect
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

SPECIAL_TOKENS = ["<|pad|>", "<|begin|>", "<|end|>", "<|im_start|>", "<|MASK|>"]  # ids 0 to 4
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
WINDOW = 21
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 108,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}
DELTA = RECURRENT | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 20, "mamba_chunk_size": 16}
SPARSE = {"moe_intermediate_size": 44, "num_experts_per_tok": 3}
QWEN_SPARSE = SPARSE | {"num_experts": 7, "shared_expert_intermediate_size": 52}
GROUPED = SPARSE | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
LATENT = GROUPED | {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "head_dim": 12,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 20,
    "v_head_dim": 18,
}
NEMOTRON = GROUPED | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 14,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 52,
}
GRANITE = (RECURRENT | MAMBA) | {
    "shared_intermediate_size": 52,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.4,
}
FALCON = MAMBA | {
    "mamba_d_ssm": 112,
    "embedding_multiplier": 2.0,
    "lm_head_multiplier": 0.8,
    "mlp_multipliers": [1.3, 0.7],
    "key_multiplier": 1.6,
    "attention_in_multiplier": 0.75,
    "attention_out_multiplier": 1.2,
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.9,
    "ssm_multipliers": [0.6, 1.4, 0.8, 1.2, 0.5],
}
GEMMA3 = ALTERNATING | {
    "query_pre_attn_scalar": 17,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = ALTERNATING | {"global_head_dim": 40, "final_logit_softcapping": 4.0}
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 72,
}

# name: (architecture, config). With a `vision_config`, the rest is the text config.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    "llama_biased": (
        "LlamaForCausalLM",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    ),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "qwen2": ("Qwen2ForCausalLM", {"head_dim": 12, "rope_parameters": YARN}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", SPARSE | {"num_experts": 7, "mlp_only_layers": [0]}),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA | QWEN_SPARSE | {"norm_topk_prob": False}),
    "qwen3_5": ("Qwen3_5ForCausalLM", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_vision": ("Qwen3_5ForConditionalGeneration", DELTA | {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", DELTA | QWEN_SPARSE),
    "qwen3_5_moe_vision": (
        "Qwen3_5MoeForConditionalGeneration",
        DELTA | QWEN_SPARSE | {"vision_config": QWEN_VISION},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        NEMOTRON | {"hybrid_override_pattern": "M-*E", "num_hidden_layers": 4},
    ),
    "nemotron_h_latent": (
        "NemotronHForCausalLM",
        NEMOTRON
        | {
            "hybrid_override_pattern": "ME",
            "moe_latent_size": 28,
            "mlp_bias": True,
            "use_bias": True,
        },
    ),
    "granite": (
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {"num_local_experts": 0, "position_embedding_type": "rope", "tie_word_embeddings": True},
    ),
    "granite_moe": (
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {
            "num_local_experts": 7,
            "position_embedding_type": "nope",
            "time_step_limit": [0.3, 0.9],
        },
    ),
    "falcon_h1": ("FalconH1ForCausalLM", FALCON | {"mamba_rms_norm": False}),
    "falcon_h1_normed": (
        "FalconH1ForCausalLM",
        FALCON
        | {"mamba_rms_norm": True, "mamba_n_groups": 2}
        | dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), True),
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 20},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", GROUPED | {"attention_bias": True, "use_qk_norm": True}),
    "minimax_m2": (
        "MiniMaxM2ForCausalLM",
        {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "rotary_dim": 12,
            "num_key_value_heads": 1,
        },
    ),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        LATENT
        | {"q_lora_rank": 36, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        ALTERNATING
        | {
            "query_pre_attn_scalar": 17,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "gemma3": ("Gemma3ForCausalLM", GEMMA3 | {"attn_logit_softcapping": 2.0}),
    "gemma3_vision": (
        "Gemma3ForConditionalGeneration",
        GEMMA3 | {"vision_config": SIGLIP | {"image_size": 16, "patch_size": 1}},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ALTERNATING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4_moe_vision": (
        "Gemma4ForConditionalGeneration",
        GEMMA4
        | {
            "vision_config": SIGLIP | {"num_key_value_heads": 1, "head_dim": 8},
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 44,
        },
    ),
    "olmo2": ("Olmo2ForCausalLM", {}),
    "exaone4": ("Exaone4ForCausalLM", ALTERNATING),
    "gpt_oss": (
        "GptOssForCausalLM",
        ALTERNATING
        | {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
}


def tiny_checkpoint(family: str, published_names: bool = True, **overrides: Any) -> Path:
    """A float32 checkpoint of a recipe, with `overrides` of its config. Do not write to it.

    Without `published_names`, tensors are named as transformers holds them in memory.
    """
    architecture, settings = RECIPES[family]
    recipe = architecture, COMMON | settings | overrides, published_names
    key = hashlib.sha256(repr((recipe, _builder_version())).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"samewise-tests-{getpass.getuser()}", f"{family}-{key}")
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch, "built")
            _save_model(built, *copy.deepcopy(recipe))
            _save_tokenizer(built)
            with suppress(OSError):  # another process finished the same recipe first
                built.rename(folder)
    return folder


@cache
def transformers_model(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """The oracle. Eager attention, because the other kinds skip Gemma 2's soft cap."""
    import transformers

    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return getattr(transformers, architecture).from_pretrained(folder, **options)


def transformers_logprobs(
    folder: Path, tokens: list[int], dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """`[len(tokens), vocabulary]`: the distribution of the token after each."""
    with torch.no_grad():
        output = transformers_model(folder, dtype)(torch.tensor([tokens]), use_cache=False)
    return output.logits[0].float().log_softmax(1)


def transformers_scores(folder: Path, tokens: list[int]) -> list[float]:
    """The logprob of each token after the first."""
    return transformers_logprobs(folder, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()


@cache
def _builder_version() -> str:
    sources = map(inspect.getsource, (_save_model, _randomize, _save_tokenizer))
    return repr((version("transformers"), SPECIAL_TOKENS, CHAT_TEMPLATE, *sources))


def _save_model(folder: Path, architecture: str, settings: dict, published_names: bool) -> None:
    import transformers

    model_class = getattr(transformers, architecture)
    if vision := settings.pop("vision_config", None):
        settings = {"text_config": settings, "vision_config": vision}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings))
        for name, tensor in model.state_dict().items():
            _randomize(name, tensor)
    model.save_pretrained(folder, max_shard_size="200KB", save_original_format=published_names)


def _randomize(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("A_log"):  # slow decay, so that a wrong state still shows much later
        tensor.uniform_(0.002, 0.03).log_()
    elif name.endswith("bias"):
        tensor.normal_(0, 0.2)
    elif tensor.ndim > 1:
        tensor.normal_(0, tensor.shape[-1] ** -0.5)
    else:
        tensor.add_(torch.randn_like(tensor) * 0.2)


def _save_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    pad, begin, end = SPECIAL_TOKENS[:3]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=begin,
        eos_token=end,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
