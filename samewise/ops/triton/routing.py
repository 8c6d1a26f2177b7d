"""Choosing experts: a warp for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.specs import Routing
from samewise.ops.triton.launch import begin, launch


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(rows, routing.top_k, dtype=torch.float32)
    size = experts // routing.groups
    launch(
        _route, (rows,),
        logits, routing.bias, chosen, weights, logits.stride(0), float(routing.scale),
        routing.score == "softmax", routing.normalize, routing.top_k,
        routing.groups, size, routing.top_groups, routing.group_top,
        *map(triton.next_power_of_2, (routing.top_k, routing.groups, size)), num_warps=1,
    )  # fmt: skip
    return chosen, weights


@triton.jit
def _best(values, ids, available, axis: tl.constexpr):
    """The largest available value and its id, the lowest on a tie."""
    largest = tl.max(tl.where(available, values, -float("inf")), axis, keep_dims=True)
    return largest, tl.min(
        tl.where(available & (values == largest), ids, 2**30), axis, keep_dims=True
    )


@triton.jit
def _route(
    logits, bias, chosen, weights, stride, scale,
    SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
    TOP_BLOCK: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    begin()
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    ids = group * SIZE + member
    available = (group < GROUPS) & (member < SIZE)
    scores = tl.load(logits + row * stride + ids, available, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + ids, available, 0.0)
    # A row of NaN still chooses real experts, since their ids become addresses.
    ranking = tl.where(ranking == ranking, ranking, -float("inf"))

    if GROUPS > 1:
        merit = tl.zeros([GROUP_BLOCK, 1], tl.float32)
        uncounted = available
        for _ in range(GROUP_TOP):
            largest, expert = _best(ranking, ids, uncounted, 1)
            merit += largest
            uncounted &= ids != expert
        closed = group < GROUPS
        for _ in range(TOP_GROUPS):
            closed &= group != _best(merit, group, closed, 0)[1]
        ranking = tl.where(closed, -float("inf"), ranking)

    places = tl.arange(0, TOP_BLOCK)[None, :]
    picks = tl.zeros([1, TOP_BLOCK], tl.int32)
    shares = tl.zeros([1, TOP_BLOCK], tl.float32)
    for place in range(TOP_K):
        pick = _best(ranking, ids, available, None)[1]
        taken = available & (ids == pick)
        picks = tl.where(places == place, pick, picks)
        shares = tl.where(places == place, tl.sum(tl.where(taken, scores, 0.0)), shares)
        available &= ~taken
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + row * TOP_K + places, picks, places < TOP_K)
    tl.store(weights + row * TOP_K + places, shares * scale, places < TOP_K)
