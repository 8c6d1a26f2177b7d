"""The GPU at hand, and how every kernel is started on it."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


class Gpu(NamedTuple):
    sm: int  # 0 under the interpreter
    processors: int


@cache
def gpu() -> Gpu:
    if not COMPILED:
        return Gpu(sm=0, processors=2)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Gpu(driver.get_current_target().arch, properties["multiprocessor_count"])


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """From SM 90 on, the kernel starts before the previous one ends, so it must call `begin`."""
    # A compiler that may fuse a multiply and an add does so differently from tile to tile.
    kernel[grid](*arguments, **options, enable_fp_fusion=False, launch_pdl=gpu().sm >= 90)


@triton.jit
def begin():
    """Wait for the previous kernel. Until then, only weights and the step's plan may be read."""
    if COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()
