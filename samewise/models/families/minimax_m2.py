"""MiniMax-M2: sigmoid-routed experts, and q and k normalized across heads."""

from samewise.models.layers import (
    Decoder,
    Mixture,
    Rope,
    Stage,
    WideNormAttention,
    gated_experts,
    pre_normed,
)
from samewise.models.scope import Scope
from samewise.ops.specs import Routing

RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


def build(root: Scope) -> Decoder:
    root.require("sliding_window", None)
    root.require("qk_norm_type", "per_layer")
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    config, mlp = scope.config, scope / "mlp"
    attention = WideNormAttention(scope / "self_attn", Rope(scope, partial=True))
    count, score = config["num_local_experts"], scope.require("scoring_func", "sigmoid")
    bias = mlp.tensor("e_score_correction_bias", count)
    routing = Routing(config["num_experts_per_tok"], score, bias=bias)
    experts = gated_experts(mlp, count, config["intermediate_size"], routing)
    return pre_normed(scope, attention, Mixture(mlp, experts))
