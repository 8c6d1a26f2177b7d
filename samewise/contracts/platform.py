"""The machine, as a value that rules read and tests can replace."""

import ctypes
import math
import os
import re
import runpy
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from platform import machine
from typing import Literal

import psutil
from msgspec import Struct
from msgspec.structs import replace

from samewise.contracts.errors import ConfigError

GIB = 1 << 30
GPU_PACKAGES = frozenset({"triton", "flashinfer"})
# The features that select a route in the CPU kernels, by their LLVM names.
_CPU_FEATURES = frozenset(
    {"avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "avx512bf16"}
    | {"neon", "dotprod", "i8mm", "bf16"}
)


class Platform(Struct, frozen=True, kw_only=True):
    device: Literal["cpu", "cuda"] = "cpu"
    cores: int = 1  # after affinity and cgroup quotas
    memory: int = 16 * GIB  # the host's bytes, after cgroup limits
    machine: str = "x86_64"
    cpu_features: tuple[str, ...] = ()
    sm: int = 0  # 10 * major + minor; 0 without a GPU
    gpus: int = 0
    gpu_name: str = ""
    gpu_memory: int = 0  # of one GPU
    packages: frozenset[str] = frozenset()  # those of GPU_PACKAGES that are installed
    interprets_triton: bool = False  # Triton's kernels run on the CPU, slowly, for tests

    @property
    def has_bfloat16(self) -> bool:
        return self.device == "cpu" or self.sm >= 80

    def describe(self) -> str:
        if self.device == "cuda":
            return f"{self.gpu_name} (SM {self.sm}, {self.gpu_memory / GIB:.0f} GiB)"
        features = " ".join((self.machine, *self.cpu_features))
        return f"{self.cores} cores ({features}) with {self.memory / GIB:.0f} GiB"

    def without_gpu(self) -> "Platform":
        return replace(self, device="cpu", sm=0, gpus=0, gpu_name="", gpu_memory=0)


def detect_platform(with_gpu: bool = True) -> Platform:
    host = Platform(
        cores=usable_cores(),
        memory=usable_memory(),
        machine=machine(),
        cpu_features=_cpu_features(),
        packages=frozenset(name for name in GPU_PACKAGES if find_spec(name)),
        interprets_triton=os.environ.get("TRITON_INTERPRET") == "1",
    )
    return _with_gpu(host) if with_gpu and _torch_has_cuda() else host


def assume_platform(name: str) -> Platform:
    """This host alone ("cpu"), or with eight 80 GiB GPUs and their packages ("sm90")."""
    host = detect_platform(with_gpu=False)
    if name == "cpu":
        return host
    if not re.fullmatch(r"sm[0-9]+", name):
        raise ConfigError(f"--assume-platform takes cpu or smNN (such as sm90), not {name!r}")
    return replace(
        host,
        device="cuda",
        sm=int(name[2:]),
        gpus=8,
        gpu_name=name,
        gpu_memory=80 * GIB,
        packages=GPU_PACKAGES,
    )


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:  # "max" and -1, which mean no quota, are not read as numbers
            limits.append(max(1, math.floor(quota[0] / quota[1])))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups (v1 and v2) and their ancestors, whose limits apply as well."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _cpu_features() -> tuple[str, ...]:
    """What Numba compiles for, which its environment variables can narrow."""
    listed = os.environ.get("NUMBA_CPU_FEATURES")
    if listed is None and os.environ.get("NUMBA_CPU_NAME") == "generic":
        listed = ""
    if listed is None:
        from llvmlite.binding import get_host_cpu_features

        listed = get_host_cpu_features().flatten()
    enabled = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    return tuple(sorted(enabled & _CPU_FEATURES))


def _torch_has_cuda() -> bool:
    """Read torch's build record, since importing torch takes over a second."""
    record = distribution("torch").locate_file("torch/version.py")
    return runpy.run_path(str(record))["cuda"] is not None


def _with_gpu(host: Platform) -> Platform:
    """Ask the driver about the first visible GPU. This makes no CUDA context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return host
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    memory, name = ctypes.c_size_t(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
        or driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    if failed:
        return host
    return replace(
        host,
        device="cuda",
        sm=10 * major.value + minor.value,
        gpus=count.value,
        gpu_name=name.value.decode(),
        gpu_memory=memory.value,
    )
