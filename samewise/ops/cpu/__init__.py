"""Kernels for the CPU, compiled by Numba. Every activation is float32."""

from samewise.ops.cpu.backend import CpuOps

__all__ = ["CpuOps"]
