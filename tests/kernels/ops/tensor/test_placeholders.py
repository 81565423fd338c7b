"""Concat ignores the other axes of a part that has no elements, as ONNX Runtime does."""

import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal, parse, run, run_onnxruntime

SHAPES = [
    [(1, 0, 4), (3, 5, 4)],
    [(3, 5, 4), (1, 0, 7)],
    [(0, 0, 0), (3, 5, 4), (2, 0, 2), (3, 1, 4)],
    [(1, 0, 4), (3, 0, 2)],
    [(0, 2, 4), (0, 3, 1)],
]
JOINS = [
    "y = Concat <axis = -2> ({})",
    "s = SequenceConstruct ({}) y = ConcatFromSequence <axis = 1> (s)",
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shape_rule(shapes):
    Node("Concat", *(normal(*shape) for shape in shapes), axis=1).matches()


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("first_is_fixed", [False, True])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_later_nodes_see_the_true_shape(shapes, first_is_fixed, join, optimize):
    feeds = {f"x{index}": normal(*shape) for index, shape in enumerate(shapes)}
    declared = ["B,?,D"] * len(shapes)
    if first_is_fixed:
        declared[0] = ",".join(map(str, shapes[0]))
    inputs = ", ".join(f"float[{dims}] {name}" for dims, name in zip(declared, feeds, strict=True))
    nodes = f"{join.format(', '.join(feeds))} shape = Shape (y)"
    model = parse(f"g ({inputs}) => (float[] y, int64[] shape) {{ {nodes} }}")
    (y,) = Node("Concat", *feeds.values(), axis=1).reference()
    assert_match(run(model, feeds, optimize=optimize), [y, np.array(y.shape)])


def test_quantized():
    model = parse("""
    g (uint8[] a, uint8[] b) => (uint8[] y) <float s = {1}, uint8 z = {0}> {
      y = com.microsoft.QLinearConcat <axis = 1> (s, z, a, s, z, b, s, z)
    }""")
    feeds = {"a": codes(np.uint8, 1, 0), "b": codes(np.uint8, 3, 2)}
    assert_match(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    "shapes", [[(0, 3), (3, 2)], [(2, 0), (0, 3)], [(0,), (3, 2)], [(1, 0), (2, 2), (3, 2)]]
)
def test_no_element_of_the_result_is_made_up(shapes):
    with pytest.raises(FlowrtError, match="must have the same"):
        Node("Concat", *(normal(*shape) for shape in shapes), axis=-1).run()
