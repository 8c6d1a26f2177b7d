"""Config-only model folders, for benchmarks on random weights.

    samewise serve --model-path $(python -m benchmarks.shapes qwen3-8b) \
        --load-format dummy --skip-tokenizer-init
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any


def config(architecture: str, model_type: str, *sizes: int, **rest: Any) -> dict[str, Any]:
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    keys += ("num_attention_heads", "num_key_value_heads", "head_dim")
    common = {"dtype": "bfloat16", "max_position_embeddings": 32768, "eos_token_id": 2}
    named = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return named | common | dict(zip(keys, sizes, strict=True)) | rest


SMALL_MODEL, DEFAULT_MODEL = (f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (135, 360))

TIED = {"tie_word_embeddings": True}
SHAPES = {
    "llama-3.2-1b": config("Llama", "llama", 128256, 2048, 8192, 16, 32, 8, 64, **TIED),
    "qwen3-4b": config("Qwen3", "qwen3", 151936, 2560, 9728, 36, 32, 8, 128, **TIED),
    "qwen3-8b": config("Qwen3", "qwen3", 151936, 4096, 12288, 36, 32, 8, 128),
    "qwen3.5-0.8b": config(
        *("Qwen3_5", "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256),
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        **TIED,
    ),
    # The sizes of Granite 3.1 3B-A800M: 3.3 billion parameters, 0.9 billion of them active.
    "experts-3b": config(
        *("Qwen3Moe", "qwen3_moe", 49152, 1536, 512, 32, 24, 8, 64),
        num_experts=40,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        norm_topk_prob=True,
        **TIED,
    ),
    # The same, with one MLP as wide as the 8 chosen experts together.
    "experts-3b-dense": config("Qwen3", "qwen3", 49152, 1536, 4096, 32, 24, 8, 64, **TIED),
    # Mamba-2 in nine layers of ten, as in Granite 4.0 H.
    "mamba-1b": config(
        *("GraniteMoeHybrid", "granitemoehybrid", 100352, 1536, 4096, 30, 12, 4, 128),
        layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 3,
        num_local_experts=0,
        shared_intermediate_size=4096,
        mamba_n_heads=48,
        mamba_d_head=64,
        mamba_d_state=128,
        **TIED,
    ),
    "qwen3-30b-a3b": config(
        *("Qwen3Moe", "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    # DeepSeek-V2-Lite, cut to 5 of its 27 layers.
    "mla-3b": config(
        *("DeepseekV2", "deepseek_v2", 102400, 2048, 10944, 5, 16, 16, 64),
        q_lora_rank=None,
        first_k_dense_replace=1,
        n_routed_experts=64,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
    ),
    "gemma-3-1b": config(
        *("Gemma3", "gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256), sliding_window=512
    ),
}


def shape_folder(name: str, **overrides: Any) -> Path:
    """A temporary folder with the shape's config.json."""
    folder = Path(tempfile.mkdtemp(prefix=f"samewise-{name}-"))
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | overrides, indent=2))
    return folder


def locate(model: str) -> tuple[str, dict[str, str]]:
    """The path and flags that serve a shape on random weights, or any other model as it is."""
    if model not in SHAPES:
        return model, {}
    return str(shape_folder(model)), {"load_format": "dummy", "tokenizer_path": SMALL_MODEL}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a folder with one shape's config.json.")
    parser.add_argument("name", choices=SHAPES)
    print(shape_folder(parser.parse_args().name))
