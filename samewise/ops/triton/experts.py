"""The expert product: sort (row, expert) pairs by expert, multiply, and add up in each row's order.

The products are those of `linear`, whose bits do not depend on how many rows chose an expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from samewise.ops.triton.launch import begin, launch
from samewise.ops.triton.matmul import Groups, Matrix, matmul
from samewise.ops.triton.tiles import ProductTile

_PAIRS = tl.constexpr(1024)  # looked through at once
_TILES = tl.constexpr(128)  # written at once
_CHANNELS = 512  # added up by one program


def experts(
    x: Tensor,
    up: Matrix,
    down: Matrix,
    chosen: Tensor,
    weights: Tensor,
    residual: Tensor | None,
    live_rows: Tensor | None,
    tile: ProductTile,
) -> Tensor:
    """Rows from `live_rows[0]` on read no expert, and their results are undefined."""
    (rows, top_k), pairs, count = chosen.shape, chosen.numel(), len(up.weight.values)
    order = chosen.new_empty(pairs)
    tiles = chosen.new_empty(min(pairs, pairs // tile.rows + count), 3)
    launch(_sort, (count,), chosen, live_rows, order, tiles, rows, len(tiles), top_k, tile.rows)
    inner = matmul(x, up, tile, x.dtype, groups=Groups(order, tiles, top_k))
    results = matmul(inner, down, tile, x.dtype, groups=Groups(order, tiles, 1))

    out = x.new_empty(rows, down.outputs)
    launch(
        _sum, (rows, triton.cdiv(down.outputs, _CHANNELS)),
        results, weights, residual, out, 0 if residual is None else residual.stride(0),
        down.outputs, top_k, _CHANNELS, num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def _first_tile(pairs_before, expert, TILE_ROWS: tl.constexpr):
    """Either bound leaves each earlier expert enough tiles, so no prefix sum is needed."""
    return tl.minimum(pairs_before, pairs_before // TILE_ROWS + expert)


@triton.jit(do_not_specialize=["rows", "tile_count"])
def _sort(
    chosen, live_rows, order, tiles, rows, tile_count, TOP_K: tl.constexpr, TILE_ROWS: tl.constexpr
):  # fmt: skip
    """Each program lists one expert's pairs, and fills the tiles up to the next expert's."""
    begin()
    expert = tl.program_id(0)
    pairs = (rows if live_rows is None else tl.load(live_rows)) * TOP_K
    earlier = tl.zeros([_PAIRS], tl.int32)
    for start in range(0, pairs, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        earlier += (tl.load(chosen + pair, pair < pairs, expert) < expert).to(tl.int32)
    first = tl.sum(earlier)

    end = first
    for start in range(0, pairs, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        own = (tl.load(chosen + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, pair, own != 0)
        end += tl.sum(own)

    low, high = _first_tile(first, expert, TILE_ROWS), _first_tile(end, expert + 1, TILE_ROWS)
    high = tl.where(expert + 1 == tl.num_programs(0), tile_count, high)
    for start in range(low, high, _TILES):
        tile = start + tl.arange(0, _TILES)
        at = first + (tile - low) * TILE_ROWS
        tl.store(tiles + 3 * tile, at, tile < high)
        tl.store(tiles + 3 * tile + 1, tl.minimum(tl.maximum(end - at, 0), TILE_ROWS), tile < high)
        tl.store(tiles + 3 * tile + 2, expert, tile < high)


@triton.jit
def _sum(
    results, weights, residual, out, residual_stride, width,
    TOP_K: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    begin()
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros([CHANNELS], tl.float32)
    for place in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + place) * width + c, c < width, 0.0)
        total = tl.fma(result.to(tl.float32), tl.load(weights + row * TOP_K + place), total)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + c, c < width, 0.0).to(tl.float32)
    tl.store(out + row * width + c, total, c < width)
