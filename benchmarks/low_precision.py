"""Each scheme's matrix products on this CPU, and the time and peak memory of loading in it.

python -m benchmarks.low_precision [--model PATH] [SCHEME...]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks import limits
from samewise.args import ServerArgs, resolve
from samewise.contracts.schemes import NO_SCHEME, SCHEMES
from samewise.executor.start import open_ops
from samewise.models import list_modules, load_model
from samewise.models.precision import Precision

ROWS = (1, 16, 512)


def measure(path, scheme):
    """Loading's seconds and peak bytes, the weights' bytes, and the layers' seconds for `ROWS`."""
    context = resolve(ServerArgs(model_path=path, quantization=scheme, device="cpu"))
    ops, matrices = open_ops(context), []
    pack = ops.pack
    ops.pack = lambda *parts: matrices.append(pack(*parts)) or matrices[-1]
    began = time.perf_counter()
    model = load_model(context, ops)
    loading = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    planned = Precision(context, list_modules(context.model)).describe()["bytes"]

    torch.set_num_threads(1)
    layers = [matrix for matrix in matrices if matrix.width != model.vocab_size]
    x = torch.randn(max(ROWS), max(matrix.depth for matrix in layers))
    rows = torch.ones(1, dtype=torch.int32)

    def products():
        for matrix in layers:
            ops.linear(x[:, : matrix.depth], matrix)

    program, seconds = ops.record(products, rows, "body"), []
    for count in ROWS:
        rows[0], times = count, []
        for _ in range(2 if count > 100 else 10):
            began = time.perf_counter()
            program.run()
            times.append(time.perf_counter() - began)
        seconds.append(min(times))
    read = sum(matrix.panels.nbytes for matrix in layers)
    weights = sum(m.depth * m.width * (1 + m.activation.gated) for m in layers)
    rates = [2 * weights * count / each for count, each in zip(ROWS, seconds, strict=True)]
    return loading, peak, planned, read / seconds[0], rates[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A dense one."
    )
    parser.add_argument("schemes", nargs="*", default=[NO_SCHEME, *SCHEMES])
    options = parser.parse_args()
    for name in options.schemes:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            loading, peak, planned, read, rates = fresh.submit(
                measure, options.model, name
            ).result()
        print(
            f"{name}: loads {planned / 1e9:.2f} GB in {loading:.1f} s with a peak of "
            f"{peak / 1e9:.2f} GB; {read / 1e9:.0f} GB/s for 1 row, and",
            " and ".join(
                f"{r / 1e9:.0f} GOP/s for {n}" for n, r in zip(ROWS[1:], rates, strict=True)
            ),
        )
    print(limits.measure())
