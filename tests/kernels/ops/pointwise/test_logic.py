import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate

VALUES = np.float32([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan])


@pytest.mark.parametrize("name", ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"])
def test_comparisons(name):
    Node(name, VALUES[:, None], VALUES).matches_each()
    Node(name, 2**62 + 1, 2**62).matches_each()
    narrow = VALUES.astype(bfloat16)
    assert_exactly(evaluate(name, narrow[:, None], narrow), evaluate(name, VALUES[:, None], VALUES))


@pytest.mark.parametrize("name", ["And", "Or", "Xor"])
def test_boolean_operators(name):
    Node(name, [[False], [True]], [False, True]).matches_each()


def test_strings_compare_and_are_chosen():
    words, other = np.array(["a", "b"], object), np.array("b", object)
    assert_exactly(evaluate("Equal", words, other), [False, True])
    assert_exactly(evaluate("Where", [True, False], other, words), np.array(["b", "b"], object))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, float8_e5m2])
def test_special_values_are_found(dtype):
    x = VALUES.astype(dtype)
    assert_exactly(evaluate("IsNaN", x), np.isnan(VALUES))
    assert_exactly(evaluate("IsInf", x, detect_negative=0), np.isposinf(VALUES))
    assert_exactly(evaluate("IsInf", x, detect_positive=0), np.isneginf(VALUES))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_shifts_past_the_width_leave_only_the_sign(dtype):
    x, counts = dtype([[5], [-5]]), dtype([1, -1, np.iinfo(dtype).bits, 100])
    left = evaluate("BitShift", x, counts, direction="LEFT", opset=28)
    right = evaluate("BitShift", x, counts, direction="RIGHT", opset=28)
    assert_exactly(left, dtype([[10, 0, 0, 0], [-10, 0, 0, 0]]))
    assert_exactly(right, dtype([[2, 0, 0, 0], [-3, -1, -1, -1]]))


def test_bad_direction_and_condition():
    with pytest.raises(FlowrtError, match="LEFT"):
        evaluate("BitShift", np.uint8(1), np.uint8(1), direction="UP")
    with pytest.raises(FlowrtError, match=r"condition.*bool"):
        evaluate("Where", [2], [1], [0])
