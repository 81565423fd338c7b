"""Machine code loads wherever it is put, and NumPy takes over where there can be none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import flowrt

DIGITS = f"""
import numpy as np, flowrt
demo = {str(Path(flowrt.__file__).with_name("demo"))!r}
images = np.random.default_rng(0).random((5, 1, 8, 8), np.float32)
def run(rows=5, **fields):
    session = flowrt.InferenceSession(demo + "/digits.onnx", flowrt.SessionOptions(**fields))
    return session.run(None, {{"images": images[:rows]}})[0]
plain = run(kernels="numpy", graph_optimization_level=flowrt.GraphOptimizationLevel.ORT_DISABLE_ALL)
"""
CHECK = "for rows in (5, 3): np.testing.assert_allclose(run(rows), plain[:rows], 1e-4, 1e-5)"
REFUSE = """
from flowrt_kernels.simd.compiler import host
link, allowed = host.link, iter(range({}))
def refuse(*arguments):
    if next(allowed, None) is None:
        raise OSError("no executable memory")
    return link(*arguments)
host.link = refuse
"""


def python(program, **environment):
    command = [sys.executable, "-W", "always", "-c", program]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("breakage", "cause"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite"),
        ("import sys; sys.modules['numba'] = None", "numba"),
        (REFUSE.format(0), "no executable memory"),
        (REFUSE.format(8), "no executable memory"),
    ],
    ids=["no llvmlite", "no numba", "nothing loads", "some kernels load"],
)
def test_without_native_code_it_says_so_once_and_runs_on_numpy(breakage, cause):
    messages = python(breakage + DIGITS + CHECK)
    assert messages.count("flowrt is running on NumPy") == 1
    assert cause in messages


def test_numba_s_debugging_variables_do_not_break_a_cold_start(tmp_path):
    program = """
import numpy as np, numba, onnx.parser, flowrt
text = '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (y) { y = Softmax(x) }'
session = flowrt.InferenceSession(onnx.parser.parse_model(text))
assert session.run(None, {"x": np.ones(4, "f4")})[0].tolist() == [0.25] * 4
assert numba.config.DISABLE_JIT
"""
    settings = {"NUMBA_DISABLE_JIT": "1", "NUMBA_BOUNDSCHECK": "1", "FLOWRT_CACHE": str(tmp_path)}
    assert "NumPy" not in python(program, **settings)
    assert list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_may_lie_over_2_gib_from_its_constants():
    python(DIGITS + CHECK)  # Fills the cache, so that the children below only load.
    crowd = """
import ctypes, mmap, os
large, pages = np.empty(3 << 30, np.uint8), []
def address(page):
    return ctypes.addressof(ctypes.c_char.from_buffer(page))
while not pages or address(pages[-1]) > large.ctypes.data:
    pages.append(mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
for free in range(2, 9):  # A kernel's first sections land above the array, and the rest below.
    if not (child := os.fork()):
        for page in pages[-free:-1]:
            page.close()
        os._exit(not np.allclose(run(), plain, 1e-4, 1e-5))
    assert os.waitpid(child, 0)[1] == 0
"""
    assert "NumPy" not in python(DIGITS + crowd)
