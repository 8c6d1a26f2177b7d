"""Runs step plans on one device."""

from collections import deque
from functools import partial

from torch import Tensor

from samewise.args import Context
from samewise.contracts.plan import Commit, StepPlan, StepResult
from samewise.executor.budget import cpu_budget, gpu_budget, measure_largest_step
from samewise.executor.forward import Forward
from samewise.executor.head import Head, PendingPicks
from samewise.executor.inputs import PageTables
from samewise.executor.pools import Pools, plan_layout
from samewise.models import load_model
from samewise.models.base import Step
from samewise.ops.base import Ops
from samewise.speculative.draft import Draft


class Executor:
    """A `StepRunner`. That protocol says what each call means."""

    def __init__(self, context: Context, ops: Ops) -> None:
        args = context.args
        self._model = load_model(context, ops)
        self._draft = None
        if args.speculative_algorithm == "DFLASH":
            self._draft = Draft(context, ops, self._model)
        self.mask_token = self._draft.mask_token if self._draft else 0
        self.block_size = self._draft.config.block_size if self._draft else 0
        caches = self._model.caches + (self._draft.caches if self._draft else [])

        pages_each = (args.context_length + self.block_size) // args.page_size + 2
        device, sequences = ops.settings.device, args.max_running_requests
        tables = PageTables(device, sequences * pages_each, args.page_size)
        if device.type == "cpu":
            budget = cpu_budget(context)
        else:
            step_bytes = measure_largest_step(args, self._run_target, caches, ops, tables)
            budget = gpu_budget(args, step_bytes, self._model.vocab_size)
        budget = ops.ranks.least(budget)
        self.layout = plan_layout(caches, ops.settings.kv_dtype.itemsize, budget, args)
        self._pools = Pools(caches, self.layout, ops)

        forward = partial(Forward, ops=ops, tables=tables, max_sequences=sequences)
        self._target = forward(self._run_target, self._pools.storage)
        self._proposer = forward(self._draft.forward, self._pools.storage) if self._draft else None
        self._head = Head(self._model, ops)
        self._in_flight: deque[PendingPicks] = deque()
        self._last_picks: Tensor | None = None

    def launch(self, plan: StepPlan) -> None:
        self._pools.copy(plan)
        hidden, starts = self._target.run(plan.segments, self._last_picks, plan.commit_follows)
        pending = self._head.launch(hidden, plan.segments, starts)
        self._last_picks = pending.tokens_on_device
        self._in_flight.append(pending)

    def collect(self) -> StepResult:
        return self._in_flight.popleft().wait()

    def commit(self, commits: list[Commit]) -> None:
        self._target.commit(commits)

    def propose(self, plan: StepPlan) -> list[int]:
        assert self._proposer is not None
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
