"""DeepSeek-V2 and V3: latent attention, and shared and routed experts after some dense layers."""

from collections.abc import Callable

from samewise.models.layers import (
    Decoder,
    LatentAttention,
    Mixer,
    Mixture,
    Stage,
    biased_routing,
    gated_experts,
    gated_mlp,
    pre_normed,
)
from samewise.models.scope import Scope
from samewise.ops.specs import Routing


def build(root: Scope) -> Decoder:
    root.require("moe_layer_freq", 1)
    skip_prediction_layers(root)
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    routing = softmax_routing if scope.config["model_type"] == "deepseek_v2" else biased_routing
    attention = LatentAttention(scope / "self_attn")
    return pre_normed(scope, attention, feed_forward(scope / "mlp", index, routing))


def skip_prediction_layers(root: Scope) -> None:
    """The layers that predict further tokens are numbered on from the model's own."""
    first = root.config["num_hidden_layers"]
    count = root.config.get("num_nextn_predict_layers") or root.config.get("num_mtp_layers", 0)
    for index in range(first, first + count):
        root.loader.tensors.skip(rf"model\.layers\.{index}\.")


def feed_forward(scope: Scope, index: int, routing: Callable[[Scope], Routing]) -> Mixer:
    config = scope.config
    bias = config.get("mlp_bias", False)
    if index < config["first_k_dense_replace"]:
        return gated_mlp(scope, bias=bias)
    width, copies = config["moe_intermediate_size"], config["n_shared_experts"]
    experts = gated_experts(scope, config["n_routed_experts"], width, routing(scope))
    shared = gated_mlp(scope / "shared_experts", width * copies, bias=bias) if copies else None
    return Mixture(scope, experts, shared)


def softmax_routing(scope: Scope) -> Routing:
    config = scope.config
    grouped = scope.require("topk_method", "greedy", "group_limited_greedy") != "greedy"
    return Routing(
        top_k=config["num_experts_per_tok"],
        score=scope.require("scoring_func", "softmax"),
        normalize=bool(scope.require("norm_topk_prob", False, None)),
        scale=float(config["routed_scaling_factor"]),
        groups=config["n_group"] if grouped else 1,
        top_groups=config["topk_group"] if grouped else 1,
    )
