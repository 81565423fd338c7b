"""`flowrt doctor` and `flowrt warm`."""

import json
import os
import subprocess
import sys

import onnx
import pytest

from flowrt.cli import kernel_checks
from flowrt_kernels.simd.compiler import host
from flowrt_kernels.simd.runtime.recording import Recording


def test_doctor_describes_the_machine_and_passes(flowrt_command, monkeypatch):
    monkeypatch.setattr("flowrt.cli.doctor.requested_threads", lambda: 1)
    monkeypatch.setattr("flowrt.cli.doctor.core_limits", lambda: {"the affinity mask": 4})
    done = flowrt_command("doctor", "--json")
    found = json.loads(done.out)
    assert not done.code
    assert [c["problem"] for c in found["checks"]] == [None] * len(kernel_checks.MODELS)
    assert (found["threads"], found["threads_source"]) == (1, "OMP_NUM_THREADS")
    assert (found["lanes"], found["missing_for_extras"]["data"]) == (host.LANES, [])


def test_doctor_fails_when_a_kernel_is_wrong(flowrt_command, monkeypatch):
    results = Recording._results
    monkeypatch.setattr(Recording, "_results", lambda *given: [y * 3 for y in results(*given)])
    done = flowrt_command("doctor")
    assert done.code == 1
    assert done.out.count("FAILED") == len(kernel_checks.MODELS)


def test_a_family_that_runs_in_numpy_does_not_pass(monkeypatch):
    monkeypatch.setitem(kernel_checks.MODELS, "other", "g (float[3,3] x) => (y) { y = Det(x) }")
    assert "ran in NumPy" in kernel_checks.check("other").problem


@pytest.mark.parametrize("family", ["", host.FAMILY])
def test_a_warmed_model_compiles_nothing_more(tmp_path, family):
    """With a family, the cache is made as another machine of that family would make it."""
    text = "g (float[N,8] x) => (y) { y = Softmax(x) }"
    onnx.save(onnx.parser.parse_model(kernel_checks._HEADER + text), tmp_path / "m.onnx")
    environment = os.environ | {"FLOWRT_CACHE": str(tmp_path / "cache")}

    def notices(*arguments, **more):
        command = [sys.executable, "-m", "flowrt", *arguments, tmp_path / "m.onnx"]
        done = subprocess.run(command, env=environment | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert "compiling the softmax" in notices("warm", "--threads", "1", FLOWRT_PROCESSOR=family)
    assert not any("gemm" in file.name for file in (tmp_path / "cache").iterdir())
    assert "compiling" not in notices("warm", "--dim", "N=100000")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--processor", "z80"], "or all, got 'z80'"),
        (["m.onnx", "--processor", "all"], "takes no model"),
        (["--dim", "N=1"], "need a model"),
    ],
)
def test_warm_refuses_flags_that_make_no_sense(flowrt_command, arguments, cause):
    done = flowrt_command("warm", *arguments)
    assert done.code == 1
    assert cause in done.err
