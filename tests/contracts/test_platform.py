import os

import pytest

from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import (
    assume_platform,
    detect_platform,
    usable_cores,
    usable_memory,
)

V2, V1 = "0::/pod/box\n", "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/\n"


def machine(root, membership, files):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 48),
        (V2, {"pod/box/cpu.max": "max 100000\n"}, 48),
        (V2, {"pod/box/cpu.max": "200000 100000\n"}, 2),
        (V2, {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "350000 100000\n"}, 3),
        (V2, {"cpu.max": "50000 100000\n"}, 1),  # a container sees its own group as the root
        (V2, {"cpu.max": "6400000 100000\n"}, 48),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 48),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "400000", "cpu/pod/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_obey_quota_and_affinity(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    assert usable_cores(machine(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V2, {"pod/box/memory.max": "max\n", "pod/memory.max": "4096\n"}),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/pod/box/memory.limit_in_bytes": "4096\n",
            },
        ),
    ],
)
def test_memory_obeys_the_tightest_limit(tmp_path, membership, files):
    assert usable_memory(machine(tmp_path, membership, files)) == 4096


def test_cpu_features_are_those_that_numba_compiles_for(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma,-avx512f,+sse2")
    assert detect_platform().cpu_features == ("avx2", "fma")


def test_any_sm_can_be_assumed():
    platform = assume_platform("sm103")
    assert (platform.device, platform.sm) == ("cuda", 103)
    assert platform.packages == {"triton", "flashinfer"}
    with pytest.raises(ConfigError, match="cpu or smNN"):
        assume_platform("h100")
