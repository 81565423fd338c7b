"""If, Loop, Scan, and the sequences and optionals that flow through them."""

import numpy as np
import pytest

from flowrt.errors import FlowrtError
from flowrt.formats import load_model
from flowrt.graph.infer import infer_graph
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.specs import Spec
from tests.kernels.ops.nodes import infer
from tests.support import assert_match, normal, parse, run, run_onnxruntime

GROWING = """
g (int64 n, float[1,3] x) => (float[?,3] y, int64[?] lengths) {
  y, lengths = Loop (n, "", x) <body = b (int64 i, bool go, float[?,3] rows)
      => (bool on, float[?,3] more, int64 length) {
    on = Identity (go)
    more = Concat <axis = 0> (rows, x)
    length = Size (rows)
  }>
}"""


def inferred(model):
    graph = load_model(model).graph
    infer_graph(graph)
    return [repr(graph.spec(name)) for name in graph.outputs]


def assert_like_onnxruntime(model, **feeds):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    expected = run_onnxruntime(model, feeds)
    for optimize in (False, True):
        assert_match(run(model, feeds, optimize=optimize), expected)


@pytest.mark.parametrize("trips", [-1, 0, 1, 3])
def test_loop_state_may_grow(trips):
    assert_like_onnxruntime(parse(GROWING), n=trips, x=normal(1, 3))


def test_only_the_axis_that_grows_becomes_unknown():
    assert inferred(parse(GROWING)) == ["float32[y[0],3]", "int64[lengths[0]]"]


def test_growth_that_takes_many_iterations_to_spread():
    """Each state takes the one before it, so the last first changes size in the sixth iteration."""
    inputs = ", ".join(f"float[?] s{k}" for k in range(6))
    outputs = ", ".join(f"float[?] t{k}" for k in range(6))
    shifts = " ".join(f"t{k + 1} = Identity (s{k})" for k in range(5))
    model = parse(f"""
    g (int64 n, float[1] x) => (int64[?] lengths) {{
      a, b, c, d, e, f, lengths = Loop (n, "", x, x, x, x, x, x) <body = b
          (int64 i, bool go, {inputs}) => (bool on, {outputs}, int64 length) {{
        on = Identity (go)
        t0 = Concat <axis = 0> (s0, x)
        {shifts}
        length = Size (s5)
      }}>
    }}""")
    assert_like_onnxruntime(model, n=8, x=normal(1))


def test_nested_loops_are_not_inferred_exponentially_often():
    calls = 0

    def nest(depth, state):
        def body(iteration, condition, carried):
            nonlocal calls
            calls += 1
            if depth:
                nest(depth - 1, Spec(FLOAT32, (1,)))
            return [condition, Spec(FLOAT32, carried.shape and (carried.shape[0] + 1,))]

        return infer("Loop", None, None, state, body=body)

    nest(16, Spec(FLOAT32, (1,)))
    assert calls < 200


COUNTING = """
g (int64 n, bool start, float16[2] x) => (float16[?,2] rows) {{
  rows = Loop ({operands}) <body = b (int64 i, bool go) => (bool on, float16[2] row) {{
    two = Constant <value_int = 2> ()
    on = Less (i, two)
    row = Neg (x)
  }}>
}}"""


@pytest.mark.parametrize(
    ("operands", "start", "trips"),
    [("n, start", True, 3), ("n, start", False, 0), ('"", start', True, 3), ('n, ""', True, 5)],
)
def test_loop_modes(operands, start, trips):
    feeds = {"n": np.array(5), "start": np.array(start), "x": np.float16([1, 2])}
    (rows,) = run(parse(COUNTING.format(operands=operands)), feeds)
    assert_match([rows], [np.tile(-feeds["x"], (trips, 1))])


def test_scan_output_must_keep_its_shape():
    model = parse(
        GROWING.replace("Size (rows)", "NonZero (rows)").replace("64 length", "64[] length")
    )
    with pytest.raises(FlowrtError, match=r"one shape.*iteration 1"):
        run(model, {"n": np.array(2), "x": normal(1, 3)})


@pytest.mark.parametrize("choice", [False, True])
def test_if_keeps_what_both_branches_share(choice):
    model = parse("""
    g (bool c, float[2,3] x) => (float[?,3] y) {
      y = If (c) <
        then_branch = t () => (float[4,3] a) { a = Concat <axis = 0> (x, x) },
        else_branch = e () => (float[2,3] b) { b = Neg (x) }>
    }""")
    assert inferred(model) == ["float32[y[0],3]"]
    assert_like_onnxruntime(model, c=choice, x=normal(2, 3))


SUMS = """
g (float[] first, float[] x {more}) => (float[] last, float[] sums) {{
  last, sums = Scan ({lengths} first, x) <num_scan_inputs = 1, {attributes},
      body = b (float[2] total, float[2] row) => (float[2] next, float[2] out) {{
    next = Add (total, row)
    out = Neg (next)
  }}>
}}"""


def sums(attributes, shapes, opset=18, more="", lengths=""):
    text = SUMS.format(attributes=attributes, more=more, lengths=lengths)
    for shape in shapes:
        text = text.replace("float[]", f"float[{shape}]", 1)
    return parse(text, opset)


def test_scan_axes_and_directions():
    attributes = (
        "scan_input_axes = [-1], scan_input_directions = [1], "
        "scan_output_axes = [1], scan_output_directions = [1]"
    )
    model = sums(attributes, ["2", "2,T", "2", "2,T"])
    assert inferred(model) == ["float32[2]", "float32[2,T]"]
    assert_like_onnxruntime(model, first=normal(2), x=normal(2, 5))
    got = run(model, {"first": normal(2), "x": normal(2, 0)})
    assert_match(got, [normal(2), normal(2, 0)])


def test_batched_scan_pads_short_samples():
    shapes = ["3,2", "3,4,2"] * 2
    model = sums("directions = [1]", shapes, opset=8, more=", int64[3] n", lengths="n,")
    assert_like_onnxruntime(model, first=normal(3, 2), x=normal(3, 4, 2), n=[4, 1, 2])
    last, out = run(model, {"first": normal(3, 2), "x": normal(3, 4, 2), "n": np.array([0, 1, 0])})
    assert np.array_equal(last[0], normal(3, 2)[0])
    assert np.count_nonzero(out) == 2


@pytest.mark.parametrize("split", [2, [1, 0, 4]])
@pytest.mark.parametrize("position", [-3, -1, 0, 2])
def test_sequence_editing(split, position):
    model = parse(
        """
        g (float[2,5] x, int64 at) => (float[2,?] y, int64 n, int64[2] shape) {
          parts = SplitToSequence <axis = -1> (x, split)
          more = SequenceInsert (parts, x, at)
          fewer = SequenceErase (more)
          y = ConcatFromSequence <axis = 1> (fewer)
          n = SequenceLength (more)
          part = SequenceAt (parts, at)
          shape = Shape (part)
        }""",
        split=split,
    )
    assert_like_onnxruntime(model, x=normal(2, 5), at=position)


def test_sequence_position_does_not_wrap():
    model = parse("""
    g (float[2] x, int64 at) => (float[2] y) {
      s = SequenceConstruct (x)
      y = SequenceAt (s, at)
    }""")
    with pytest.raises(FlowrtError, match="position -2 is out of range"):
        run(model, {"x": normal(2), "at": np.array(-2)})


def test_elements_of_an_input_sequence_may_differ_under_one_size_name():
    model = parse("""
    g (seq(float[N]) s) => (seq(int64) lengths) {
      lengths = SequenceMap (s) <body = b (float[N] x) => (int64 n) { n = Size (x) }>
    }""")
    assert run(model, {"s": [normal(2), normal(5)]}) == [[2, 5]]
    assert run(model, {"s": []}) == [[]]


def test_empty_optional():
    text = """
    g () => ({result} y) {{ nothing = Optional <type = float[2]> () y = {name} (nothing) }}"""
    assert run(parse(text.format(result="bool", name="OptionalHasElement")), {}) == [False]
    with pytest.raises(FlowrtError, match="optional is empty"):
        run(parse(text.format(result="float[2]", name="OptionalGetElement")), {})


@pytest.mark.parametrize("declared", ["2,3", "K,3", "?,?"])
@pytest.mark.parametrize(("trips", "start"), [(0, True), (4, False), (2, True)])
def test_with_no_trips_a_scan_output_has_its_declared_shape(declared, trips, start):
    model = parse(f"""
    g (int64 n, bool start, float[H,W] x) => (float[] y, int64[] shape) {{
      y = Loop (n, start) <body = b (int64 i, bool go) => (bool on, float[{declared}] row) {{
        on = Identity (go)
        row = Neg (x)
      }}>
      shape = Shape (y)
    }}""")
    assert_like_onnxruntime(model, n=trips, start=start, x=normal(2, 3))


@pytest.mark.parametrize(("outer", "inner"), [(0, 0), (0, 2), (2, 0), (2, 2)])
def test_nested_loops_with_no_trips(outer, inner):
    model = parse("""
    g (int64 n, int64 m, float[] x) => (float[] y) {
      y = Loop (n, "") <body = a (int64 i, bool go) => (bool on, float[?,3] rows) {
        on = Identity (go)
        rows = Loop (m, "") <body = b (int64 j, bool c) => (bool d, float[3] row) {
          d = Identity (c)
          row = Neg (x)
        }>
      }>
    }""")
    assert_like_onnxruntime(model, n=outer, m=inner, x=normal(3))


def test_a_scan_of_nothing_has_its_declared_shape():
    model = sums("scan_output_axes = [1]", [])
    assert run(model, {"first": normal(2), "x": normal(0, 2)})[1].shape == (2, 0)


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("given", ["", "[1]"])
@pytest.mark.parametrize(("counter", "condition"), [("", "[1]"), ("[1]", ""), ("[1]", "[1]")])
def test_the_body_decides_the_rank_of_its_counter_and_condition(counter, condition, given, trips):
    model = parse(f"""
    g (int64{given} n, bool{condition} start) => (int64[] counts, bool[] flags, int64[] shapes) {{
      counts, flags, shapes = Loop (n, start) <body = b (int64{counter} i, bool{condition} go)
          => (bool{condition} on, int64[] count, bool{condition} flag, int64[] s) {{
        on = Identity (go)
        count = Neg (i)
        flag = Not (go)
        s = Shape (i)
      }}>
    }}""")
    n, start = np.full([1] * bool(given), trips), np.full([1] * bool(condition), True)
    assert_like_onnxruntime(model, n=n, start=start)
