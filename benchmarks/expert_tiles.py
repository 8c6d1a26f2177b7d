"""Time one expert layer of Qwen3-30B-A3B with several tiles on this GPU, and check each one.

Run `python -m benchmarks.expert_tiles`. The first line is with the tiles in use.
"""

from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from samewise.ops import create_ops
from samewise.ops.base import OpsSettings
from samewise.ops.specs import Activation, Routing
from samewise.ops.triton.experts import experts
from samewise.ops.triton.tiles import ProductTile
from samewise.ops.weights import Weight

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
TILES = [(16, 32, 256, 4, 4), (32, 128, 64, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 4, 3)]


def main():
    torch.set_default_device("cuda")
    ops = create_ops("triton", OpsSettings(torch.device("cuda"), torch.bfloat16, torch.bfloat16))
    gated = Activation("silu", gated=True)
    up = ops.pack(Weight(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 45), activation=gated)
    down = ops.pack(Weight(torch.randn(EXPERTS, HIDDEN, WIDTH) / 28))
    x, logits = torch.randn(4096, HIDDEN).bfloat16(), torch.randn(4096, EXPERTS)

    def layer(rows, tile):
        arguments = x[:rows], up, down, *ops.route(logits[:rows], Routing(TOP_K))
        if tile is None:
            return ops.experts(*arguments)
        return experts(*arguments, None, None, ProductTile(*tile))

    alone = layer(1, None)
    for tile in [None, *TILES]:
        print(f"{tile or 'in use'}: same bits {torch.equal(layer(4096, tile)[:1], alone)}")
        for rows in (1, 8, 128, 512, 4096):
            seconds = do_bench_cudagraph(partial(layer, rows, tile), rep=3) / 1000
            used = len(logits[:rows].topk(TOP_K).indices.unique())
            rate = 2 * 3 * HIDDEN * WIDTH / seconds  # an expert's bytes, or its FLOPs for a row
            print(
                f"  {rows} rows: {seconds * 1e6:.0f} us, {rate * used / 1e9:.0f} GB/s,"
                f" {rate * rows * TOP_K / 1e12:.0f} TFLOP/s"
            )


if __name__ == "__main__":
    main()
