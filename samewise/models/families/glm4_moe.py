"""GLM-4.5 and its successors: partly rotary attention with DeepSeek-V3's experts."""

from samewise.models.families.deepseek import feed_forward, skip_prediction_layers
from samewise.models.layers import Attention, Decoder, Rope, Stage, biased_routing, pre_normed
from samewise.models.scope import Scope


def build(root: Scope) -> Decoder:
    skip_prediction_layers(root)
    return Decoder(root, layer)


def layer(scope: Scope, index: int) -> list[Stage]:
    attention = Attention(
        scope / "self_attn",
        Rope(scope, partial=True),
        bias=scope.config["attention_bias"],
        head_norms=scope.config["use_qk_norm"],
    )
    return pre_normed(scope, attention, feed_forward(scope / "mlp", index, biased_routing))
