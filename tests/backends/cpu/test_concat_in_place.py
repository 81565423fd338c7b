"""Convolutions that write straight into a Concat give what a copy would."""

import numpy as np
import pytest

import flowrt
from flowrt.errors import FlowrtError
from flowrt_kernels.simd.kernels.movement import concat
from tests.support import assert_match, normal, parse, run

WEIGHTS = {
    "point": normal(16, 16, 1, 1) / 4,
    "wide": normal(240, 16, 1, 1) / 4,
    "square": normal(16, 16, 3, 3) / 12,
    "half": normal(8, 8, 3, 3) / 8,
    "depthwise": normal(16, 1, 3, 3) / 3,
    "grouped": normal(16, 4, 3, 3) / 6,
    "halves": [8, 8],
}
SAME = "pads=[1,1,1,1]"
A, B = "a = Conv(x, point)\n", f"b = Conv<{SAME}>(a, square)\n"
SPLIT = f"p, q = Split<axis=1>(a, halves)\n r = Conv<{SAME}>(q, half)\n"

# The nodes, the outputs, and how many parts must still be copied.
CASES = {
    "a part feeds the next": (A + B + "y = Concat<axis=1>(a, b)", "y", 0),
    "a residual from the same Concat": (
        A + B + "c = Add(b, a)\n y = Concat<axis=-3>(c, a)",
        "y",
        0,
    ),
    "gaps between pixels": (A + "b = Conv(x, wide)\n y = Concat<axis=1>(b, a)", "y", 0),
    "narrow groups": (
        f"a = Conv<group=16, {SAME}>(x, depthwise)\n b = Conv<group=4, {SAME}>(a, grouped)\n"
        "y = Concat<axis=1>(a, b)",
        "y",
        0,
    ),
    "the pieces of a split": (A + SPLIT + "y = Concat<axis=1>(p, q, r)", "y", 0),
    "the pieces out of order": (A + SPLIT + "y = Concat<axis=1>(q, p, r)", "y", 2),
    "a part twice": (A + B + "y = Concat<axis=1>(a, b, a)", "y", 1),
    "other parts": (A + "e = Exp(x)\n y = Concat<axis=1>(x, a, e)", "y", 2),
    "parts that are outputs": (A + B + "y = Concat<axis=1>(a, b)", "y, a, b", 0),
    "two Concats": (A + B + "y = Concat<axis=1>(a, b)\n z = Concat<axis=1>(b, x, a)", "y, z", 3),
    "a part read after the Concat": (
        A + B + "j = Concat<axis=1>(a, b)\n y = Relu(j)\n c = Conv(b, point)\n z = Add(c, a)",
        "y, z",
        0,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_match_and_belong_to_the_caller(case, monkeypatch):
    body, outputs, copies = CASES[case]
    model = parse(f"g (float[N,16,H,W] x) => ({outputs}) {{ {body} }}", **WEIGHTS)
    copied, original = [], concat.copy
    monkeypatch.setattr(concat, "copy", lambda *args: copied.append(1) or original(*args))
    monkeypatch.setattr(concat, "_SHORT_ROW", 0)
    session = flowrt.InferenceSession(model, flowrt.SessionOptions(num_threads=1))
    for shape in [(1, 16, 9, 11), (2, 16, 20, 3)]:
        feeds = {"x": normal(*shape)}
        expected = run(model, feeds, optimize=False)
        copied.clear()
        results = session.run(None, feeds)
        assert len(copied) == copies
        assert_match(results, expected, 1e-5)
        for index, result in enumerate(results):
            assert result.flags.c_contiguous
            assert not any(np.shares_memory(result, other) for other in results[:index])


def test_a_joint_takes_no_room_in_an_earlier_segment(monkeypatch):
    body = A + "s = Asinh(a)\n b = Conv(s, point)\n y = Concat<axis=1>(a, b)"
    model, feeds = (
        parse(f"g (float[N,16,H,W] x) => (y) {{ {body} }}", **WEIGHTS),
        {"x": normal(1, 16, 5, 5)},
    )
    shapes, original = [], concat.empty_images
    monkeypatch.setattr(
        concat,
        "empty_images",
        lambda t, shape, **k: shapes.append(shape) or original(t, shape, **k),
    )
    assert_match(run(model, feeds), run(model, feeds, optimize=False))
    assert [shape[1] for shape in shapes] == [16, 32]


def test_parts_of_different_sizes_are_refused():
    body = A + "b = Conv(x, square)\n y = Concat<axis=1>(a, b)"
    model = parse(f"g (float[N,16,H,W] x) => (y) {{ {body} }}", **WEIGHTS)
    with pytest.raises(FlowrtError, match="Concat"):
        run(model, {"x": normal(1, 16, 5, 5)})
