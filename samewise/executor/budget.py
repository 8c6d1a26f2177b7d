"""What `--mem-fraction-static` leaves for the pools, once the weights are loaded."""

from collections.abc import Callable, Sequence

import psutil
import torch
from torch import Tensor

from samewise.args import Context, ServerArgs
from samewise.contracts.cache import CacheDeclaration, CacheLayout
from samewise.contracts.plan import MAX_COMMIT_ROWS
from samewise.executor.head import MAX_ROWS
from samewise.executor.inputs import BatchInputs, PageTables
from samewise.executor.pools import Pools
from samewise.models.base import Step
from samewise.ops.base import Ops

# Logits, scores and noise: once while the head warms up, and up to thrice in its graphs' pool.
_LOGITS_HELD = 12


def cpu_budget(context: Context) -> int:
    args = context.args
    share = context.platform.memory // (args.tp_size // args.nnodes)
    budget = int(args.mem_fraction_static * share) - psutil.Process().memory_info().rss
    sized = args.max_total_tokens or args.max_mamba_cache_size
    if sized or context.sources["mem_fraction_static"] == "user":
        return budget
    # A prefix cache fills whatever it is given, and other programs need the host too.
    return min(budget, share // 4)


def gpu_budget(args: ServerArgs, step_bytes: int, vocab_size: int) -> int:
    # Graphs of several buckets share one pool, which fragments, hence twice the largest step.
    working = 2 * step_bytes + _LOGITS_HELD * MAX_ROWS * vocab_size * 4
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return free - max(int((1 - args.mem_fraction_static) * total), working)


def measure_largest_step(
    args: ServerArgs,
    network: Callable[[Step], Tensor],
    caches: Sequence[CacheDeclaration],
    ops: Ops,
    tables: PageTables,
) -> int:
    """The bytes of GPU memory that a full step of padding rows works in."""
    storage = Pools(caches, CacheLayout(tables.page_size, 0), ops).storage
    torch.cuda.reset_peak_memory_stats()
    before, most = torch.cuda.memory_allocated(), args.chunked_prefill_size
    for rows, commit_follows in ((most, False), (min(most, MAX_COMMIT_ROWS), True)):
        rows = ops.bucket(rows)
        sequences = min(rows, args.max_running_requests)
        inputs = BatchInputs(ops.settings.device, rows, sequences, tables)
        ops.begin_step(inputs.batch, inputs.host)
        network(Step(inputs.batch, storage, [] if commit_follows else None))
    return torch.cuda.max_memory_allocated() - before
