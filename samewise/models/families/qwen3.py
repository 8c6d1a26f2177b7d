"""Qwen3, dense and with experts."""

from samewise.models.layers import (
    Attention,
    Decoder,
    Experts,
    Mixture,
    Rope,
    Stage,
    gated_experts,
    gated_mlp,
    layer_window,
    pre_normed,
)
from samewise.models.scope import Scope
from samewise.ops.specs import Routing


def build(root: Scope) -> Decoder:
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    bias = scope.config["attention_bias"]
    attention = Attention(
        scope / "self_attn",
        Rope(scope),
        bias=bias,
        output_bias=bias,
        head_norms=True,
        window=layer_window(scope, index),
    )
    experts = sparse_experts(scope / "mlp", index)
    mlp = Mixture(scope / "mlp", experts) if experts else gated_mlp(scope / "mlp")
    return pre_normed(scope, attention, mlp)


def sparse_experts(scope: Scope, index: int) -> Experts | None:
    """The experts of a layer, unless it is dense."""
    config = scope.config
    count = config.get("num_experts") or config.get("num_local_experts")
    skipped = (index + 1) % config.get("decoder_sparse_step", 1)
    if not count or skipped or index in config.get("mlp_only_layers", ()):
        return None
    routing = Routing(config["num_experts_per_tok"], normalize=config.get("norm_topk_prob", True))
    return gated_experts(scope, count, config["moe_intermediate_size"], routing)
