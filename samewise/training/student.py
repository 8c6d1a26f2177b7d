"""The draft network with trainable weights, and its published files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

from samewise.contracts.cache import CacheLayout
from samewise.contracts.dflash import ARCHITECTURE, Config, DraftConfig
from samewise.executor.pools import Pools
from samewise.models.base import Step
from samewise.models.layers import Linear
from samewise.models.loader import Loader
from samewise.models.modules import Index
from samewise.models.scope import Scope
from samewise.models.tensors import Tensors
from samewise.ops.specs import Norm
from samewise.speculative.dflash import DraftNetwork
from samewise.training.blocks import Blocks, TrainingOps


def design(target: Config, layers: int, block_size: int, window: int) -> dict[str, Any]:
    """The config.json of a new draft. It attends no further back than it was trained to."""
    hidden, depth = target["hidden_size"], target["num_hidden_layers"]
    head_size = 64 if hidden < 1024 else 128
    # Short of the last layer, whose output other engines report only after the final norm.
    taps = {max(0, round(i * (depth - 1) / (layers + 1)) - 1) for i in range(1, layers + 2)}
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "block_size": block_size,
        "num_target_layers": depth,
        "dflash_config": {
            "target_layer_ids": sorted(taps),
            "mask_token_id": target["vocab_size"] - 1,
        },
        "vocab_size": target["vocab_size"],
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "num_attention_heads": 8 * max(1, hidden // (8 * head_size)),
        "num_key_value_heads": 8,
        "head_dim": head_size,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": window,
        "is_causal": False,
    }


class _Initial(Tensors):
    """The weights before any training."""

    def read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        # Layers start close to doing nothing, so the small embeddings are not drowned.
        gain = 0.02 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.5
        return (torch.randn(shape) * gain * shape[1] ** -0.5)[index]


@dataclass(frozen=True, eq=False)
class _NotingNorms(Scope):
    """The loader lists the matrices, but not the norms, which are trained too."""

    norms: dict[str, Tensor] = field(default_factory=dict)

    def norm(self, name: str, size: int | None = None) -> Norm:
        norm = super().norm(name, size)
        self.norms[f"{self.prefix}{name}.weight"] = norm.weight
        return norm


class Student:
    def __init__(self, config: DraftConfig, ops: TrainingOps, source: Tensors | None = None):
        loader = Loader(source or _Initial(), ops)
        scope = _NotingNorms(loader, config.network)
        self.network = DraftNetwork(scope, config)
        loader.load()
        self._storage = Pools(loader.caches, CacheLayout(1, 0), ops).storage
        self._products = cast(list[Linear], loader.products)
        self.norms = scope.norms
        self.matrices = [product.matrix.weight.values for product in self._products]
        for weight in self.weights:
            weight.requires_grad_()

    @property
    def weights(self) -> list[Tensor]:
        return [*self.matrices, *self.norms.values()]

    def __call__(self, features: Tensor, embedded: Tensor, blocks: Blocks) -> Tensor:
        positions = torch.cat([torch.arange(n, device=features.device) for n in blocks.lengths])
        context = Blocks(positions, blocks.lengths, [])
        self.network.write_context(Step(cast(Any, context), self._storage), [features])
        return self.network.forward(Step(cast(Any, blocks), self._storage), embedded)

    def publish(self, folder: Path, raw_config: Config, feature_scale: Tensor) -> None:
        """Write the published format. `feature_scale` was applied to the features in training."""
        tensors = dict(self.norms)
        for product, matrix in zip(self._products, self.matrices, strict=True):
            names = [part.stored[0].name for part in product.parts]
            tensors |= zip(names, matrix.split(product.widths[0]), strict=True)
        tensors["fc.weight"] = tensors["fc.weight"] * feature_scale
        partial = folder / "model.safetensors.partial"
        stored = {name: value.detach().to("cpu", torch.bfloat16) for name, value in tensors.items()}
        save_file(stored, partial, {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(raw_config, indent=2) + "\n", "utf-8")
        partial.replace(folder / "model.safetensors")
