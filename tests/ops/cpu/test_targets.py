"""The routes that this machine would not take: AVX2 is run, and Arm is compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from samewise.ops.cpu.vectors import FEATURES

OPS_TESTS = Path(__file__).parent.parent
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
AVX512 = AVX2 | {
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+avx512f,+avx512dq,+avx512bw,+avx512vl"
}
# Kernels made for AVX2 hold no x86 intrinsics, so they are the ones that Arm gets.
FOR_ARM = """
import llvmlite.binding as llvm
from llvmlite import ir
from samewise.ops.cpu import attention, compiler, linear, matrix, sampling, staging, tile, vectors

def for_arm(text):
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_assembly(module)

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
product = linear._product_kernel(matrix.plain_format(tile.BFLOAT16))
for kernel in (product, attention._attend_kernel(tile.BFLOAT16, True), sampling._sample):
    assert "fmla" in for_arm(compiler.compile_function(kernel.run).library.get_llvm_str())

wait = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "wait")
vectors.ARM, staging._builders[:] = True, [ir.IRBuilder(wait.append_basic_block())]
vectors.pause()
staging.builder().ret_void()
assert "isb" in for_arm(str(wait.module))
"""


def run_python(target, *arguments):
    if not FEATURES.issuperset(target["NUMBA_CPU_FEATURES"].replace("+", "").split(",")):
        pytest.skip("this CPU lacks the route's instructions")
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | target, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def run_op_tests(target, selection):
    files = [OPS_TESTS / f"test_{op}.py" for op in ("linear", "rowwise", "attention", "sampling")]
    run_python(target, "-m", "pytest", "-qx", "-k", selection, *files)


def test_the_main_ops_on_avx2():
    run_op_tests(AVX2, "cpu-bfloat16 and (linear or grouped or window) or cpu-1003")


@pytest.mark.slow
@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512 without bfloat16"])
def test_every_op_on_a_narrower_x86(target):
    run_op_tests(target, "cpu")


@pytest.mark.slow
def test_kernels_compile_for_arm():
    run_python(AVX2, "-c", FOR_ARM)
