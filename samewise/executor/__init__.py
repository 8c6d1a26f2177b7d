"""Turns step plans into tensors, runs them and samples, on one rank or several."""

from samewise.args import Context
from samewise.contracts.plan import StepRunner
from samewise.executor.parallel import Leader
from samewise.executor.start import build_executor


def start_executor(context: Context) -> StepRunner:
    return build_executor(context) if context.args.tp_size == 1 else Leader(context)
