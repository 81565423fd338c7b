"""A process's first run is as accurate as its later ones."""

import subprocess
import sys

import pytest

pytest.importorskip("torch", reason="it needs the `torch` extra")

# The race in MKL spoils a few first runs in a hundred, and a fork is a cheap new process.
COUNT_DIFFERENT_FIRST_RUNS = """
import os
import numpy as np
from tests.backends.torch.support import session
from tests.support import normal, parse

model = parse("g (float[N,N] x) => (y) { p = MatMul(x, x) y = Erf(p) }")
opened = session(model, "torch:cpu", intra_op_num_threads=2)
feeds, different = {"x": normal(384, 384) / 4}, 0
for _ in range(150):
    if not (child := os.fork()):
        first, second = opened.run(None, feeds), opened.run(None, feeds)
        os._exit(not np.allclose(first, second, rtol=0, atol=1e-5))
    different += os.waitpid(child, 0)[1] != 0
print(different)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has loaded torch")
def test_threads_that_first_use_vector_math_together_lose_no_digits(pytestconfig):
    command = [sys.executable, "-c", COUNT_DIFFERENT_FIRST_RUNS]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=300)
    assert int(output) == 0
