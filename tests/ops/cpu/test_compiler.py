"""The disk cache of machine code."""

import os
import subprocess
import sys

from samewise.ops.cpu import linear, matrix, tile, vectors
from samewise.ops.cpu.compiler import fingerprint

CONSTANT = "def number(): return {}"
PROGRAM = """
import ctypes, constant
from samewise.ops.cpu.compiler import machine_code
from samewise.ops.cpu.staging import primitive

number = primitive(constant.number)

def answer() -> int:
    return number()

result = ctypes.c_int64()
ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(machine_code(answer))(ctypes.byref(result), None)
print(result.value)
"""
FINGERPRINTS = """
import gc, samewise.ops.cpu
from samewise.contracts.schemes import SCHEMES
from samewise.ops.cpu import attention, compiler, linear, quantized, tile
for dtypes, element in tile.ELEMENTS.items():
    attention._attend_kernel(element, False)
    for scheme in SCHEMES.values():
        linear._product_kernel(quantized._format(scheme, dtypes[0]))
kernels = [each for each in gc.get_objects() if type(each) is compiler.Kernel]
print(sorted(compiler.fingerprint(part) for each in kernels for part in (each.plan, each.run)))
"""


def start(program, folder):
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(folder)}
    command = [sys.executable, "-B", "-c", program]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    text, _ = process.communicate()
    assert process.returncode == 0
    return text


def test_another_process_loads_the_code_until_a_file_that_it_reaches_changes(tmp_path):
    def stored():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/kernels/*")}

    (tmp_path / "constant.py").write_text(CONSTANT.format(41))
    first, fingerprints = output(start(PROGRAM + FINGERPRINTS, tmp_path)).splitlines()
    before = stored()
    assert output(start(PROGRAM + FINGERPRINTS, tmp_path)).splitlines() == ["41", fingerprints]
    assert first == "41" and len(before) == 1 and stored() == before

    (tmp_path / "constant.py").write_text(CONSTANT.format(42))
    assert output(start(PROGRAM, tmp_path)) == "42\n"


def test_the_key_covers_formats_and_distant_constants(monkeypatch):
    def key(element):
        return fingerprint(linear._product_kernel(matrix.plain_format(element)).run)

    before = key(tile.BFLOAT16)
    assert before == key(tile.BFLOAT16) != key(tile.FLOAT32)
    monkeypatch.setattr(vectors, "LANES", 8)
    assert key(tile.BFLOAT16) != before
