"""The low-precision routes that this CPU would not take by itself."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir
from numba.types import int32

from samewise.ops.cpu import dots, staging, vectors

AVX2 = "sse2,avx,avx2,fma,f16c"
INTEGERS = "cpu and not float32 and (int8 or int4 or saturate)"
ROUTES = {
    "avx2": AVX2,
    "avxvnni": f"{AVX2},avxvnni",
    "avx512": f"{AVX2},avx512f,avx512bw,avx512vl,avx512dq",
    "portable": "sse2,avx,f16c",
}


@pytest.mark.parametrize(
    ("route", "chosen"),
    [
        ("avx2", f"{INTEGERS} and not lookups"),
        pytest.param("avx2", "cpu", marks=pytest.mark.slow),
        *(pytest.param(route, INTEGERS, marks=pytest.mark.slow) for route in list(ROUTES)[1:]),
    ],
)
def test_the_products_tests_pass_on_a_narrower_x86(route, chosen):
    features = ROUTES[route].split(",")
    if not vectors.FEATURES.issuperset(features):
        pytest.skip("this CPU lacks the route's instructions")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+" + ",+".join(features)}
    tests = Path(__file__).parents[1] / "test_quantized.py"
    command = [sys.executable, "-m", "pytest", "-qx", "-m", "not slow", tests, "-k", chosen]
    result = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_arm_route_compiles_to_four_dot_instructions(monkeypatch):
    kind = staging.Vector(int32, vectors.LANES)
    vector, module = staging.llvm_type(kind), ir.Module()
    function = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    monkeypatch.setattr(staging, "_builders", [builder])
    monkeypatch.setattr(dots, "FEATURES", {"neon", "dotprod"})
    builder.ret(dots.dot_bytes(*(staging.Value(x, kind) for x in function.args), False).code)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(
        features="+dotprod"
    )
    assert machine.emit_assembly(llvm.parse_assembly(str(module))).count("sdot") == 4
