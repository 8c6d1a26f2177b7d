"""Two CPU ranks with one core each against one process with two, in Llama-3.2-1B's shape."""

import statistics
import time
from array import array
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.shapes import shape_folder

STEPS = {"decode, 1 request": (1, 1), "decode, 16 requests": (16, 1), "prefill of 256": (1, 256)}


def measure(ranks):
    from samewise.args import ServerArgs, resolve
    from samewise.contracts.plan import Pick, Sampler, Segment, StepPlan
    from samewise.executor import group, start_executor
    from samewise.ops.ranks import Ranks

    talking = [0.0]

    def timed(method):
        def call(*arguments):
            began = time.perf_counter()
            method(*arguments)
            talking[0] += time.perf_counter() - began

        return call

    Ranks.all_reduce, Ranks.all_gather = timed(Ranks.all_reduce), timed(Ranks.all_gather)
    group.Group.send = timed(group.Group.send)

    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu"}
    folder = str(shape_folder("llama-3.2-1b"))
    context = resolve(ServerArgs(model_path=folder, tp_size=ranks, threads=2 // ranks, **flags))
    before = psutil.Process().memory_info().rss
    executor = start_executor(context)
    figures = {"loaded": psutil.Process().memory_info().rss - before}
    for name, (requests, rows) in STEPS.items():
        pages = [array("i", range(1 + 16 * i, 17 + 16 * i)).tobytes() for i in range(requests)]
        plan = StepPlan([Segment(0, [5] * rows, own, [Pick(rows - 1, Sampler())]) for own in pages])
        samples = []
        for _ in range(4 if rows > 1 else 24):
            began, talking[0] = time.perf_counter(), 0.0
            executor.launch(plan)
            executor.collect()
            samples.append((time.perf_counter() - began, talking[0]))
        figures[name] = [statistics.median(column) for column in zip(*samples[1:], strict=True)]
    executor.close()
    return figures


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        one, two = pool.map(measure, (1, 2))
    print(
        f"Memory that loading takes on rank 0: {two['loaded'] / one['loaded']:.0%} of one process's"
    )
    for name in STEPS:
        (alone, _), (shared, talking) = one[name], two[name]
        print(
            f"{name}: one process {alone * 1e3:.1f} ms, two ranks {shared * 1e3:.1f} ms "
            f"({alone / shared:.0%} of the speed), of which {talking * 1e3:.1f} ms communicating"
        )
