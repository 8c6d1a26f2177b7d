"""Random DFlash drafts for the tiny checkpoints, in the published format."""

import json

import torch
from safetensors.torch import save_file

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, WIDTH, BLOCK, MASK = 72, 4, 2, 20, 52, 6, 4
CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500.0,
    "block_size": BLOCK,
    "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": MASK},
}
LAYER_SHAPES = {
    "self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE),
    "self_attn.q_norm": (HEAD_SIZE,),
    "self_attn.k_norm": (HEAD_SIZE,),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}


def draft_weights():
    shapes = {"fc": (HIDDEN, 2 * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    shapes |= {f"layers.{i}.{name}": s for i in range(2) for name, s in LAYER_SHAPES.items()}
    generator = torch.Generator().manual_seed(1)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        f"{name}.weight": value * value.shape[1] ** -0.5 if value.ndim == 2 else 1 + 0.2 * value
        for name, value in noise.items()
    }


def save_draft(folder, weights=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(weights or draft_weights(), folder / "model.safetensors")
    return folder
