"""An expert model of 3.3 billion parameters, beside a dense one with the same active weights."""

from benchmarks.families import measure, start

if __name__ == "__main__":
    speeds = []
    for shape in ("experts-3b", "experts-3b-dense"):
        with start(shape) as engine:
            speeds.append(measure(engine, shape))
    experts, dense = speeds
    print(f"Expert prefill: {experts.prefill_flops / dense.prefill_flops:.0%} of the dense FLOP/s")
