"""The frame that every family shares: an embedding, layers, a norm and a head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samewise.models.base import Step
from samewise.models.layers.blocks import Pass, Stage
from samewise.models.layers.linear import Linear
from samewise.models.modules import Part, Role
from samewise.models.scope import Scope
from samewise.ops.specs import NO_ACTIVATION, Activation


class Embedding:
    def __init__(self, table: Linear, scale: float = 1.0) -> None:
        self.ops, self.table, self.scale = table.ops, table, float(scale)
        self.first = self.ops.ranks.rank * len(table.parts[0].rows)

    def __call__(self, tokens: Tensor) -> Tensor:
        ops = self.ops
        return ops.all_reduce(ops.embed(tokens, self.table.matrix, self.scale, self.first))


def vocabulary_part(scope: Scope, name: str, role: Role, width: int | None = None) -> Part:
    """This rank's tokens. The last token repeats so that all ranks have equally many."""
    size, ranks = scope.config["vocab_size"], scope.ops.ranks
    share = -(-size // ranks.size)
    rows = (torch.arange(share) + ranks.rank * share).clamp(max=size - 1)
    return scope.matrix(name, size, width, rows=rows, role=role)


class Decoder:
    """`layer(scope, index)` gives the stages of one layer."""

    def __init__(
        self,
        root: Scope,
        layer: Callable[[Scope, int], Sequence[Stage]],
        *,
        norm: str = "norm",
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> None:
        config, body, self.ops = root.config, root / "model", root.ops
        root.require("is_causal", True, None)
        root.require("per_layer_config", None, {})
        self.vocab_size: int = config["vocab_size"]
        self.hidden_size: int = config["hidden_size"]
        self.caches = root.loader.caches

        # The tables load first: they are the largest, and memory is still free for their copies.
        table = vocabulary_part(body, "embed_tokens", "embedding")
        head = vocabulary_part(root, "lm_head", "head")
        tensors, table_name, head_name = root.loader.tensors, table.stored[0].name, "lm_head.weight"
        # Files hold a tied table under either name or both. As in transformers, a head that
        # differs is its own.
        tied = config["tie_word_embeddings"] and not tensors.differ(table_name, head_name)
        if tied and head_name not in tensors:
            head = replace(head, stored=table.stored)
        cap = Activation("soft_cap", limit=float(soft_cap)) if soft_cap else NO_ACTIVATION
        self.head = Linear(root, head.scaled(logit_scale), activation=cap)
        self.embedding = Embedding(self.head if tied else Linear(root, table), embedding_scale)

        self.layers = [layer(body / "layers" / i, i) for i in range(config["num_hidden_layers"])]
        self.norm = body.norm(norm)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def forward(self, step: Step, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        run = Pass(step)
        x = self.embed(step.batch.tokens)
        tapped = {}
        for index, stages in enumerate(self.layers):
            for stage in stages:
                x = stage(x, run)
            if index in taps:
                tapped[index] = x
        return self.ops.norm(x, self.norm), [tapped[index] for index in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.all_gather(self.head(hidden, float32=True))[:, : self.vocab_size]
