"""Runs step plans on one device."""

from collections import deque
from functools import partial

import psutil
import torch
from torch import Tensor

from samewise.args import Context
from samewise.contracts.cache import CacheLayout
from samewise.contracts.plan import MAX_COMMIT_ROWS, Commit, StepPlan, StepResult
from samewise.executor.forward import Forward
from samewise.executor.head import MAX_ROWS, Head, PendingPicks
from samewise.executor.inputs import BatchInputs, PageTables
from samewise.executor.pools import Pools, plan_layout
from samewise.models import load_model
from samewise.models.base import Step
from samewise.ops.base import Ops
from samewise.speculative.draft import Draft

# Logits, scores and noise: once while the head warms up, and up to thrice in its graphs' pool.
_LOGITS_HELD = 12


class Executor:
    def __init__(self, context: Context, ops: Ops) -> None:
        args = context.args
        self._ops = ops
        self._model = load_model(context, ops)
        self._draft = None
        if args.speculative_algorithm == "DFLASH":
            self._draft = Draft(context, ops, self._model)
        self.mask_token = self._draft.mask_token if self._draft else 0
        self.block_size = self._draft.config.block_size if self._draft else 0
        self._caches = self._model.caches + (self._draft.caches if self._draft else [])

        pages_each = (args.context_length + self.block_size) // args.page_size + 2
        device, sequences = ops.settings.device, args.max_running_requests
        self._tables = PageTables(device, sequences * pages_each, args.page_size)
        budget = ops.ranks.least(self._memory_budget(context))
        self.layout = plan_layout(self._caches, ops.settings.kv_dtype.itemsize, budget, args)
        self._pools = Pools(self._caches, self.layout, ops)

        forward = partial(Forward, ops=ops, tables=self._tables, max_sequences=sequences)
        self._target = forward(self._run_target, self._pools.storage)
        self._proposer = forward(self._draft.forward, self._pools.storage) if self._draft else None
        self._head = Head(self._model, ops)
        self._in_flight: deque[PendingPicks] = deque()
        self._last_picks: Tensor | None = None

    def launch(self, plan: StepPlan) -> None:
        self._pools.copy(plan)
        if plan.segments:
            hidden, starts = self._target.run(plan.segments, self._last_picks, plan.commit_follows)
            pending = self._head.launch(hidden, plan.segments, starts)
        else:
            pending = PendingPicks(None, [], None)
        self._last_picks = pending.tokens_on_device
        self._in_flight.append(pending)

    def collect(self) -> StepResult:
        return self._in_flight.popleft().wait()

    def commit(self, commits: list[Commit]) -> None:
        self._target.commit(commits)

    def propose(self, plan: StepPlan) -> list[int]:
        assert self._proposer is not None
        self._pools.copy(plan)
        hidden, starts = self._proposer.run(plan.segments)
        return self._head.launch(hidden, plan.segments, starts).wait().tokens

    def close(self) -> None:
        self._in_flight.clear()

    def _run_target(self, step: Step) -> Tensor:
        if self._draft is None:
            return self._model.forward(step)[0]
        hidden, taps = self._model.forward(step, self._draft.config.taps)
        self._draft.write_context(step, taps)
        return hidden

    def _memory_budget(self, context: Context) -> int:
        """What `--mem-fraction-static` leaves for the pools, now that the weights are loaded."""
        args, fraction = context.args, context.args.mem_fraction_static
        if self._ops.settings.device.type == "cpu":
            share = context.platform.memory // (args.tp_size // args.nnodes)
            budget = int(fraction * share) - psutil.Process().memory_info().rss
            sized = args.max_total_tokens or args.max_mamba_cache_size
            if sized or context.sources["mem_fraction_static"] == "user":
                return budget
            # A prefix cache fills whatever it is given, and other programs need the host too.
            return min(budget, share // 4)
        # Graphs of several buckets share one pool, which fragments, hence twice the largest.
        working = 2 * self._largest_step_bytes(context)
        working += _LOGITS_HELD * MAX_ROWS * self._model.vocab_size * 4
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return free - max(int((1 - fraction) * total), working)

    def _largest_step_bytes(self, context: Context) -> int:
        """The GPU memory that a full step of padding rows works in."""
        args, ops = context.args, self._ops
        storage = Pools(self._caches, CacheLayout(self._tables.page_size, 0), ops).storage
        torch.cuda.reset_peak_memory_stats()
        before, most = torch.cuda.memory_allocated(), args.chunked_prefill_size
        for rows, kept in ((most, False), (min(most, MAX_COMMIT_ROWS), True)):
            rows = ops.bucket(rows)
            sequences = min(rows, args.max_running_requests)
            inputs = BatchInputs(ops.settings.device, rows, sequences, self._tables)
            ops.begin_step(inputs.batch, inputs.host)
            self._run_target(Step(inputs.batch, storage, [] if kept else None))
        return torch.cuda.max_memory_allocated() - before
