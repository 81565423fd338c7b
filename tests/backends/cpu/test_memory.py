"""What a session keeps is bounded, and a size that cannot be had is an error that names a node."""

import gc
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu import backend
from flowrt.errors import Fail
from flowrt_kernels.simd.runtime import memory
from tests.support import normal, parse, run


def test_recordings_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(backend, "_RECORDING_BYTES", 2**22)
    text = 'g (float[1,1,T] x) => (y) { y = Resize<mode="linear">(x, "", scales) }'
    session = flowrt.InferenceSession(parse(text, scales=np.float32([1, 1, 300])))
    session.run(None, {"x": normal(1, 1, 99)})
    tracemalloc.start()
    try:
        for length in range(100, 160):  # Each has about 1 MB of tables.
            session.run(None, {"x": normal(1, 1, length)})
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 2**20 < held < 2**23


def test_a_recording_gives_the_garbage_collector_little_to_visit():
    layers = "".join(f"x{i + 1} = Softmax<axis={i % 2}>(x{i}) " for i in range(100))
    session = flowrt.InferenceSession(parse(f"g (float[N,4] x0) => (x100) {{ {layers} }}"))

    def tracked_after(sizes):
        for size in sizes:
            session.run(None, {"x0": normal(size, 4)})
        for _ in range(3):  # Each pass stops tracking one more level of nested tuples.
            gc.collect()
        return len(gc.get_objects())

    before = tracked_after([2, 3])
    assert tracked_after(range(4, 54)) - before < 50 * 20


def test_closing_frees_the_arenas():
    model = parse("g (float[N,4] x) => (y) { a = Softmax(x) y = Softmax<axis=0>(a) }")
    session = flowrt.InferenceSession(model)
    gc.disable()
    try:
        session.run(None, {"x": normal(9, 4)})
        assert any(memory._idle_arenas)
        session.close()
        assert not any(memory._idle_arenas)
    finally:
        gc.enable()


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("size", [2**44, 2**62])
@pytest.mark.parametrize(
    "nodes",
    [
        '[huge] y = Resize(x, "", "", n)',
        "[huge] y = Expand(x, n)",
        "e = Expand(x, n)  [huge] y = Exp(e)",
        "[huge] y = Tile(x, n)",
        "[huge] y = ConstantOfShape(n)",
        "e = Expand(x, n)  [huge] s = Softmax(e)  y = ReduceMax(s)",
    ],
)
def test_a_huge_size_names_its_node(nodes, size, optimize):
    model = parse(f"g (float[1,1,H,W] x, int64[4] n) => (y) {{ {nodes} }}")
    feeds = {"x": normal(1, 1, 1, 1), "n": np.array([1, 1, size, 1])}
    with pytest.raises(Fail, match=r"node '(huge|Expand_0)'"):
        run(model, feeds, optimize=optimize)


def test_a_run_does_not_import_networkx():
    program = "import sys, flowrt, numpy; s = flowrt.InferenceSession(sys.argv[1]); "
    program += "s.run(None, {s.get_inputs()[0].name: numpy.ones((1, 1, 8, 8), 'f')}); "
    program += "print('networkx' in sys.modules)"
    model = Path(flowrt.__file__).parent / "demo" / "digits.onnx"
    assert subprocess.check_output([sys.executable, "-c", program, model], text=True) == "False\n"
