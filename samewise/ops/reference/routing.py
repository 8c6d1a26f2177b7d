"""Choosing experts, as `specs.Routing` defines it."""

import torch
from torch import Tensor

from samewise.ops.specs import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.float().softmax(1) if routing.score == "softmax" else logits.float().sigmoid()
    ranking = scores if routing.bias is None else scores + routing.bias
    if routing.groups > 1:
        groups = ranking.unflatten(1, (routing.groups, -1))
        merit = groups.topk(routing.group_top).values.sum(2)
        closed = torch.ones_like(merit, dtype=torch.bool)
        closed.scatter_(1, best(merit, routing.top_groups), False)
        ranking = groups.masked_fill(closed[:, :, None], -torch.inf).flatten(1)
    chosen = best(ranking, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen.int(), weights * routing.scale


def best(values: Tensor, count: int) -> Tensor:
    """Indices of the largest values along the last dimension, ties to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]
