"""Batch-invariant GPU kernels. With `TRITON_INTERPRET=1` they run, slowly, on the CPU."""

from samewise.ops.triton.backend import TritonOps

__all__ = ["TritonOps"]
