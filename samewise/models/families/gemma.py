"""Gemma 2 and 3: window layers, and norms by 1 + weight around every sublayer."""

from collections.abc import Callable
from dataclasses import replace

from samewise.models.layers import (
    Attention,
    Decoder,
    Rope,
    Stage,
    gated_mlp,
    layer_window,
    post_normed,
)
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    root.require("use_bidirectional_attention", False, None)
    return decoder(replace(root, norm_offset=1.0), layer)


def decoder(root: Scope, layer: Callable[[Scope, int], list[Stage]]) -> Decoder:
    config = root.config
    root.function("hidden_activation")  # refused under the name that the config has
    return Decoder(
        root.using(hidden_act=config["hidden_activation"]),
        layer,
        embedding_scale=config["hidden_size"] ** 0.5,
        soft_cap=config["final_logit_softcapping"],
    )


def layer(scope: Scope, index: int) -> list[Stage]:
    config = scope.config
    is_gemma2 = config["model_type"] == "gemma2"
    attention = Attention(
        scope / "self_attn",
        Rope(scope, config["layer_types"][index]),
        bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        head_norms=not is_gemma2,
        scale=config["query_pre_attn_scalar"] ** -0.5,
        window=layer_window(scope, index),
        soft_cap=config["attn_logit_softcapping"] if is_gemma2 else None,  # Gemma 3 ignores it
    )
    return post_normed(scope, attention, gated_mlp(scope / "mlp"), sandwich=True)
