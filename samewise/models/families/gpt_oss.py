"""gpt-oss: window layers with sinks, and biased experts."""

import torch

from samewise.models.layers import (
    Attention,
    Decoder,
    Experts,
    Linear,
    Mixture,
    Rope,
    Stage,
    layer_window,
    pre_normed,
)
from samewise.models.modules import Module, Part, Stored
from samewise.models.scope import Scope
from samewise.ops.specs import Activation, Routing


def build(root: Scope) -> Decoder:
    root.require("swiglu_alpha", 1.702)
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    bias, window = scope.config["attention_bias"], layer_window(scope, index)
    attention = Attention(
        scope / "self_attn", Rope(scope), bias=bias, output_bias=bias, window=window, sinks=True
    )
    mlp = scope / "mlp"
    return pre_normed(
        scope, attention, Mixture(mlp, experts(mlp / "experts"), router="router", bias=True)
    )


def experts(scope: Scope) -> Experts:
    config = scope.config
    hidden, width = config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]

    def stack(name: str, outputs: int, inputs: int, **share: torch.Tensor) -> Part:
        module = Module(scope.prefix + name, (count, outputs, inputs), "expert")
        bias = scope.tensor(f"{name}_bias", count, outputs)
        stored = Stored(module.name, module.shape, transposed=True)
        return scope.part(module, [stored], bias=bias, **share)

    own = scope.share_width(width)
    # In the files, gates and the rows that they gate alternate.
    up = stack("gate_up_proj", 2 * width, hidden, rows=torch.cat([2 * own, 2 * own + 1]))
    down = stack("down_proj", hidden, width, columns=own)
    activation = Activation("swiglu_oai", gated=True, limit=float(config.get("swiglu_limit", 7.0)))
    routing = Routing(config["num_experts_per_tok"])
    return Experts(Linear(scope, up, activation=activation), Linear(scope, down), routing)
