"""flowrt imports torch only when it is asked for, and names the extra if it is missing."""

import subprocess
import sys

START = """
import sys
import numpy, pytest
import flowrt
from tests.support import options, parse

model = parse("g (float[2] x) => (y) { y = Neg(x) }")
"""


def python(code, *arguments):
    subprocess.run([sys.executable, "-c", START + code, *arguments], check=True)


def test_a_plain_run_does_not_import_torch():
    python("""
opened = flowrt.InferenceSession(model, options(False), ["CPUExecutionProvider"])
opened.run(None, {"x": numpy.ones(2, "f")})
assert "torch" not in sys.modules
""")


def test_without_torch_the_extra_is_named(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"PK")
    code = """
sys.modules["torch"] = None
with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not available"):
    flowrt.InferenceSession(model, options(False), ["CUDAExecutionProvider"])
for attempt in (
    lambda: flowrt.InferenceSession(model, options(device="cuda")),
    lambda: flowrt.OrtValue.ortvalue_from_numpy(numpy.ones(2), "cuda"),
    lambda: flowrt.InferenceSession(sys.argv[1]),
):
    with pytest.raises(flowrt.errors.FlowrtError, match=r"pip install 'flowrt.torch.'"):
        attempt()
"""
    python(code, tmp_path / "model.pt2")
