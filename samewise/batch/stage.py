"""The Ray Data stage: one engine in each actor."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from samewise.args import ServerArgs
from samewise.batch import tables
from samewise.batch.items import Item, Job, Result
from samewise.contracts.errors import ConfigError, SamewiseError
from samewise.contracts.platform import usable_cores
from samewise.engine import Frontend

BATCH_ROWS = 128
_OPEN_BATCHES = 4  # in one engine, so that it stays full while a batch's last answers finish
_START_SECONDS = 900
_HOST_MEMORY = 0.6  # for all the engines on a machine; Ray's object store takes 0.3


def answer_dataset(dataset: Any, args: ServerArgs, workers: int = 1) -> Any:
    """A Ray dataset with one result for each row of `dataset`, whatever the number of workers."""
    import ray

    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(machine.get("GPU", 0) for machine in machines))
    on_gpus = args.device == "cuda" or (gpus > 0 and args.device is None)
    if on_gpus and workers * args.tp_size > gpus:
        raise ConfigError(f"{workers} workers need {workers * args.tp_size} GPUs; Ray has {gpus}")
    cores = [int(machine["CPU"]) for machine in machines if machine.get("CPU")]
    threads = args.threads or _most_threads(cores, workers)
    return dataset.map_batches(
        EngineActor,
        fn_constructor_args=(replace(args, threads=threads, device="cuda" if on_gpus else "cpu"),),
        batch_size=BATCH_ROWS,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=workers,
            max_concurrent_calls_per_actor=_OPEN_BATCHES,
            max_tasks_in_flight_per_actor=_OPEN_BATCHES,
        ),
        num_cpus=threads - 1,  # actors that held every core would starve Ray's reads and writes
        num_gpus=args.tp_size if on_gpus else 0,
    )


class EngineActor:
    def __init__(self, args: ServerArgs) -> None:
        self._job = Job(args)
        if args.device == "cpu" and args.mem_fraction_static is None:
            share = min(1, args.threads / usable_cores())
            args = replace(args, mem_fraction_static=max(0.01, _HOST_MEMORY * share))
        self._args = args
        self._started: asyncio.Task[Frontend] | None = None

    async def __call__(self, batch: Any) -> Any:
        # Started here, on the loop that will use it. It ends when this process does.
        self._started = self._started or asyncio.create_task(self._start())
        frontend = await self._started
        items = map(tables.to_item, batch.to_pylist())
        results = await asyncio.gather(*(self._job.answer(frontend, item) for item in items))
        return tables.from_results(results)

    async def _start(self) -> Frontend:
        frontend = Frontend(self._args, own_process=True)
        await frontend.start()
        return frontend


def answer_on_ray(
    workers: int,
    address: str | None,
    args: ServerArgs,
    items: Iterable[Item],
    write: Callable[[Result], None],
) -> None:
    """Only this process touches the files, so the cluster needs no shared storage for them."""
    with connect(address) as ray:
        settings = ray.data.DataContext.get_current()
        settings.execution_options.preserve_order = True
        # Otherwise the first actor to start would take a small job whole.
        settings.wait_for_min_actors_s = _START_SECONDS
        settings.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        blocks = [ray.put(tables.from_items(chunk)) for chunk in tables.chunks(items, BATCH_ROWS)]
        results = answer_dataset(ray.data.from_arrow_refs(blocks), args, workers)
        try:
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
                for row in batch.to_pylist():
                    write(tables.to_result(row))
        except ray.exceptions.RayError as error:
            raise SamewiseError(f"the job failed on Ray: {str(error).splitlines()[-1]}") from None


@contextmanager
def connect(address: str | None = None) -> Iterator[Any]:
    """Join the cluster at `address`, or start one that stays on loopback and reports nothing.

    Call it before importing `ray`, which reads those settings on import.
    """
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only, on Linux too
        os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, other work starves them
    try:
        import ray
        import ray.data
    except ImportError:
        raise ConfigError("--ray-workers needs the extra: pip install 'samewise[ray]'") from None

    quiet = {"logging_level": "warning", "log_to_driver": False}
    if address is None:
        # Even with the dashboard and usage statistics off, Ray starts a process that asks cloud
        # metadata services where it is. Ray Data does not need that process.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init("local", num_cpus=usable_cores(), include_dashboard=False, **quiet)
    else:
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"cannot join --ray-address {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _most_threads(cores: list[int], workers: int) -> int:
    """The most threads for each worker with which all the workers fit on these machines."""
    for threads in range(max(cores, default=1), 1, -1):
        if sum(count // threads for count in cores) >= workers:
            return threads
    return 1
