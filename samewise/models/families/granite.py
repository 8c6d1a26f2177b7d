"""Granite 4: Mamba-2 or attention, then a shared MLP and optionally experts, all scaled."""

import torch

from samewise.models.layers import (
    MLP,
    Attention,
    Decoder,
    Linear,
    Mamba,
    Mixer,
    Mixture,
    Rope,
    Stage,
    gated_experts,
    layer_type,
    pre_normed,
)
from samewise.models.scope import Scope
from samewise.ops.specs import Activation, Routing

RENAMES = {
    r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",
    r"moe\.output_linear\.weight": "moe.experts.down_proj",
    r"moe\.router\.layer\.": "moe.router.",
}


def build(root: Scope) -> Decoder:
    embedding, logits = root.config["embedding_multiplier"], root.config["logits_scaling"]
    return Decoder(root, layer, embedding_scale=embedding, logit_scale=1 / logits)


def layer(scope: Scope, index: int) -> list[Stage]:
    config, scale = scope.config, scope.config["residual_multiplier"]
    mixer: Mixer
    if layer_type(scope, index, "linear_attention", "full_attention") == "linear_attention":
        mixer = Mamba(scope / "mamba", output_bias=config["mamba_proj_bias"], output_scale=scale)
    else:
        rotary = scope.require("position_embedding_type", None, "nope", "rope") == "rope"
        mixer = Attention(
            scope / "self_attn",
            Rope(scope) if rotary else None,
            bias=config["attention_bias"],
            output_bias=config["attention_bias"],
            output_scale=scale,
            scale=config["attention_multiplier"],
        )
    mlp: Mixer = shared_mlp(scope / "shared_mlp", scale)
    if count := config["num_local_experts"]:
        sparse, routing = scope / "block_sparse_moe", Routing(config["num_experts_per_tok"])
        experts = gated_experts(sparse, count, config["intermediate_size"], routing, scale)
        mlp = Mixture(sparse, experts, mlp, router="router")
    return pre_normed(scope, mixer, mlp)


def shared_mlp(scope: Scope, scale: float) -> MLP:
    width = scope.config["shared_intermediate_size"]
    own = scope.share_width(width)
    up = scope.matrix("input_linear", 2 * width, rows=torch.cat([own, width + own]))
    down = scope.matrix("output_linear", scope.config["hidden_size"], width, columns=own)
    activation = Activation(scope.function(), gated=True)
    return MLP(Linear(scope, up, activation=activation), Linear(scope, down.scaled(scale)))
