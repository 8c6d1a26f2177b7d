"""Time the Triton recurrence and convolution with several tiles on this GPU, and check each one.

Run `python -m benchmarks.recurrence_tiles`. The first tile of each kernel is the one in use.
"""

from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from samewise.ops.batch import StateSpans
from samewise.ops.reference import recurrence as reference
from samewise.ops.specs import Decay
from samewise.ops.triton import convolution, recurrence

SCAN_TILES = [recurrence.TILE, (4, 32, 8), (8, 16, 4), (2, 64, 4), (8, 32, 4), (16, 16, 3)]
CONVOLUTION_TILES = [convolution.TILE, (8, 512, 4), (32, 128, 4), (8, 256, 2)]
STEPS = {"1 x 1": (1, 1), "64 x 1": (64, 1), "1 x 4096": (1, 4096)}  # sequences x rows


def spans(sequences, rows, source=1):
    slots = torch.arange(sequences).int()
    saves = torch.zeros(sequences, rows).int()
    saves[:, -1] = slots + 1
    counts = torch.full_like(slots, rows)
    sources = (slots + 1) * source
    return StateSpans(torch.tensor([sequences]).int(), slots * rows, counts, sources, saves.ravel())


def cases():
    """The layers of Qwen3.5-0.8B and Granite 4.0 H Micro: channels, state shape and call."""
    slow, fast = (Decay(-torch.rand(heads) / 4, torch.randn(heads)) for heads in (16, 64))
    skip, taps = torch.randn(64), torch.randn(4, 6144)

    def delta(ops, x, *state):
        return ops.gated_delta(*x.split([2048, 2048, 2048, 16, 16], 1), slow, *state)

    def mamba(ops, x, *state):
        return ops.mamba2(*x.split([4096, 128, 128, 64], 1), skip, fast, *state)

    def conv(ops, x, *state):
        return ops.short_conv(x, taps, None, "silu", *state)

    yield recurrence, SCAN_TILES, 6176, (16, 128, 128), delta
    yield recurrence, SCAN_TILES, 4416, (64, 128, 64), mamba
    yield convolution, CONVOLUTION_TILES, 6144, (3, 6144), conv


def main():
    torch.set_default_device("cuda")
    for module, tiles, channels, shape, call in cases():
        x, states = torch.randn(4096, channels).bfloat16(), torch.zeros(65, *shape)
        expected = call(reference, x[:40], states, spans(1, 40, 0))
        for tile in tiles:
            module.TILE = type(module.TILE)(*tile)
            whole = call(module, x[:40], states, spans(1, 40, 0))
            saved = states[1].clone()
            cut = [call(module, x[i : i + 1], states, spans(1, 1, min(i, 1))) for i in range(40)]
            same = torch.equal(torch.cat(cut), whole) and torch.equal(saved, states[1])
            error = (whole - expected).abs().max() / expected.abs().max()
            print(f"{call.__name__} {tuple(tile)}: same bits {same}, error {error:.1e}", end="")
            for name, (sequences, rows) in STEPS.items():
                step = partial(call, module, x[: sequences * rows], states, spans(sequences, rows))
                print(f", {name} {do_bench_cudagraph(step, rep=2) * 1000:.1f} us", end="")
            print(flush=True)


if __name__ == "__main__":
    main()
