"""The tile table. On a GPU, the comparison of bits is what puts its SM in `SAME_BITS`."""

import pytest
import torch

from samewise.ops import create_ops
from samewise.ops.weights import Weight

ROWS = [1, 16, 48, 64, 200, 1024, 8192]


@pytest.fixture
def tiles():
    from samewise.ops.triton import tiles

    yield tiles
    tiles.product_tile.cache_clear()


@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 120])
def test_tiles_follow_the_rows_only_where_that_was_shown_safe(tiles, sm, monkeypatch):
    from samewise.ops.triton.launch import Gpu

    monkeypatch.setattr(tiles, "gpu", lambda: Gpu(sm, 100))
    monkeypatch.setattr(tiles, "SAME_BITS", {89, 90})
    tiles.product_tile.cache_clear()
    for columns in (64, 4096, 150_000):
        chosen = {tiles.product_tile(rows, columns, torch.float16, True) for rows in ROWS}
        assert (len(chosen) > 1) == (sm in tiles.SAME_BITS)
        assert chosen <= set(tiles.product_tiles(torch.float16, True))
    for columns in (256, 1536):
        chosen = {tiles.expert_tile(rows, 4, 128, columns, torch.float16, True) for rows in ROWS}
        assert (len(chosen) > 1) == (sm in tiles.SAME_BITS)
    for size in (64, 128, 256, 576):
        few, many = tiles.attention_tiles(size, torch.float16, True)
        assert few.keys == many.keys and (few == many or sm in tiles.SAME_BITS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only hardware can show it")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_product_tile_gives_the_same_bits(tiles, settings, dtype):
    from samewise.ops.triton.matmul import matmul

    torch.manual_seed(0)
    matrix = create_ops("triton", type(settings)(settings.device, dtype, dtype)).pack(
        Weight(torch.randn(1024, 4096))
    )
    x = (torch.randn(300, 4096) * torch.randn(4096).exp()).to(settings.device, dtype)
    first, *others = (matmul(x, matrix, t, torch.float32) for t in tiles.product_tiles(dtype, True))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("shape", [(960, 960), (576, 576), (4096, 14336), (7168, 2880)])
def test_each_threads_prefetch_is_aligned_as_its_instruction_requires(tiles, shape, dtype):
    from samewise.ops.triton.matmul import prefetch_length

    length = prefetch_length(torch.empty(shape, dtype=dtype, device="meta"))
    assert 0 < length <= shape[1]
    for tile in (tile for row in tiles._ROOMY.values() for tile in row):
        assert length // max(128 // tile.columns, 1) * dtype.itemsize % 16 == 0


def test_buckets_hold_their_rows_with_little_padding(settings):
    bucket = create_ops("triton", settings).bucket
    capacities = [bucket(rows) for rows in range(1, 20_000)]
    assert capacities == sorted(capacities)
    for rows, capacity in enumerate(capacities, 1):
        assert rows <= capacity == bucket(capacity) <= max(rows + 127, rows * 1.125)
    assert len(set(capacities[:1024])) <= 24
