"""The tile table: how a product or an attention is cut into programs, by SM version and shape.

A tile decides which matrix instruction runs, and only hardware can show that two instructions
round alike. So the tile follows the row count only on an SM in `SAME_BITS`, or when determinism is
off. `docs/gpu.md` says how to check that a GPU belongs there.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton

from samewise.ops.triton.launch import gpu

SAME_BITS: set[int] = set()


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    bulk: bool = False  # load through the tensor memory accelerator, from SM 90


class AttentionTile(NamedTuple):
    """`keys` fixes the order of the softmax's sums, so one cache's tiles all share it."""

    queries: int
    keys: int
    warps: int
    stages: int


def _tiles(*shapes: tuple) -> list[ProductTile]:
    return [ProductTile(*shape) for shape in shapes]


_MOST = 2**31
ROOMY_SMS = (90, 100)  # with 227 KiB of shared memory
_SMALL = ProductTile(32, 32, 32, 4, 2)  # without matrix instructions: float32, and SM 75
_INTERPRETED = ProductTile(16, 128, 128, 4, 1)

# For up to this many rows, the first tile that gives most processors a program, or else the last.
_ROOMY = {
    16: _tiles((16, 64, 128, 4, 4), (16, 32, 256, 4, 5), (16, 16, 512, 4, 4)),
    32: _tiles((32, 64, 128, 4, 4), (32, 32, 256, 4, 4), (32, 16, 256, 4, 6)),
    64: _tiles((64, 128, 64, 4, 4), (64, 32, 256, 4, 4, True), (64, 16, 256, 4, 5, True)),
    _MOST: _tiles(
        (128, 256, 64, 8, 4, True),
        (128, 128, 64, 8, 6, True),
        (128, 64, 128, 8, 4, True),
        (64, 64, 128, 4, 6, True),
        (64, 32, 256, 4, 4, True),
    ),
}
_COMPACT = {  # within 99 KiB of shared memory
    16: _tiles((16, 64, 128, 4, 4), (16, 32, 128, 4, 5)),
    64: _tiles((64, 128, 64, 4, 4), (64, 32, 128, 4, 4)),
    _MOST: _tiles((128, 128, 64, 8, 3), (64, 64, 64, 4, 4)),
}
_ANY_ROWS = _tiles((64, 128, 64, 4, 4), (64, 64, 128, 4, 3))  # where tiles may not follow the rows


def may_follow_rows(deterministic: bool) -> bool:
    return not deterministic or gpu().sm in SAME_BITS


def _product_table(dtype: torch.dtype, deterministic: bool) -> dict[int, list[ProductTile]]:
    sm = gpu().sm
    if sm == 0:
        return {_MOST: [_INTERPRETED]}
    if sm < 80 or dtype == torch.float32:
        return {_MOST: [_SMALL]}
    if not may_follow_rows(deterministic):
        return {_MOST: _ANY_ROWS}
    return _ROOMY if sm in ROOMY_SMS else _COMPACT


def product_tiles(dtype: torch.dtype, deterministic: bool) -> list[ProductTile]:
    """Every tile that `product_tile` can choose on this GPU."""
    return sorted({tile for row in _product_table(dtype, deterministic).values() for tile in row})


@cache
def product_tile(rows: int, columns: int, dtype: torch.dtype, deterministic: bool) -> ProductTile:
    rows = rows if may_follow_rows(deterministic) else 1
    choices = next(
        row for most, row in _product_table(dtype, deterministic).items() if rows <= most
    )
    for tile in choices:
        programs = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
        if programs >= 0.85 * gpu().processors:
            break
    return tile


def expert_tile(
    rows: int, top_k: int, experts: int, columns: int, dtype: torch.dtype, deterministic: bool
) -> ProductTile:
    """The chosen experts count as one wide product, with the rows of a busy one."""
    pairs = top_k * (rows if may_follow_rows(deterministic) else 1)
    busy = min(rows, triton.cdiv(3 * pairs, 2 * experts))  # half as many rows again as the mean
    return product_tile(busy, columns * min(pairs, experts), dtype, deterministic)


def attention_tiles(
    key_size: int, dtype: torch.dtype, deterministic: bool
) -> tuple[AttentionTile, AttentionTile]:
    """The tiles for sequences with few new rows, and with many."""
    sm = gpu().sm
    roomy = sm in ROOMY_SMS
    if sm == 0:
        few = many = both = AttentionTile(16, 64, 4, 1)
    elif sm < 80 or dtype == torch.float32:
        few = many = both = AttentionTile(16 if key_size <= 256 else 8, 16, 4, 1)
    elif key_size > 256:
        few = many = both = AttentionTile(16, 32, 8, 3 if roomy else 1)
    elif key_size > 128:
        few, many = AttentionTile(16, 32, 4, 3), AttentionTile(64, 32, 8, 3)
        both = AttentionTile(32, 32, 8, 3)
    else:  # a block's pages are loaded before its keys, so 5 stages keep 2 blocks on their way
        few, many = AttentionTile(16, 64, 4, 5), AttentionTile(128, 64, 8, 5 if roomy else 3)
        both = AttentionTile(64 if roomy else 32, 64, 4, 5)
    return (few, many) if may_follow_rows(deterministic) else (both, both)
