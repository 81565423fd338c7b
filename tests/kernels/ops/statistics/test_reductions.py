import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal

OF_NOTHING = {
    "ReduceSum": 0,
    "ReduceProd": 1,
    "ReduceMax": -np.inf,
    "ReduceMin": np.inf,
    "ReduceMean": 0,
    "ReduceL1": 0,
    "ReduceL2": 0,
    "ReduceSumSquare": 0,
    "ReduceLogSum": -np.inf,
    "ReduceLogSumExp": -np.inf,
}


@pytest.mark.parametrize("name", OF_NOTHING)
@pytest.mark.parametrize(("axes", "keepdims"), [(None, 0), ([-1], 1), ([2, 0], 0), ([1, -2], 0)])
def test_axes_as_attribute_and_input(name, axes, keepdims):
    x = normal(2, 3, 4) + 3
    Node(name, x, opset=11, axes=axes, keepdims=keepdims).matches_each()
    Node(name, x, axes, keepdims=keepdims).matches_each()


@pytest.mark.parametrize("name", OF_NOTHING)
def test_integers_scalars_and_empty_sets(name):
    Node(name, np.int32([[1, 2, 5], [-3, 9, 1]]), [1]).matches_each()
    Node(name, np.float32(2)).matches_each()
    empty = evaluate(name, normal(2, 0), [1], keepdims=0)
    assert_exactly(empty, np.full(2, OF_NOTHING[name], np.float32))


def test_no_axes_still_squares():
    result = evaluate("ReduceSumSquare", [2, 3], np.int64([]), noop_with_empty_axes=1)
    assert_exactly(result, [4, 9])


def test_integer_means_truncate_and_do_not_overflow():
    x = np.int32([[-3, -4], [2**31 - 1, 2**31 - 1]])
    assert_exactly(evaluate("ReduceMean", x, [1], keepdims=0), np.int32([-3, 2**31 - 1]))


def test_extremes_of_no_integers_or_booleans():
    assert_exactly(evaluate("ReduceMax", np.int8([])), np.int8([-128]))
    assert_exactly(evaluate("ReduceMin", np.zeros(0, bool)), [True])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = np.ones((4096, 2), dtype)
    assert_exactly(evaluate("ReduceSum", ones, [0], keepdims=0), np.full(2, 4096, dtype))
    assert_exactly(evaluate("CumSum", ones, 0)[-1], np.full(2, 4096, dtype))


def test_log_sum_exp_at_the_edges():
    x = np.float32([[1000, -np.inf], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    expected = np.float32([1000, -np.inf, np.inf, np.nan])
    assert_exactly(evaluate("ReduceLogSumExp", x, [1], keepdims=0), expected)
    assert_exactly(evaluate("LogCumSumExp", x, axis=1, opset=29)[:, -1], expected)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_positions_of_tied_extremes(name):
    x = normal(4, 6).round()
    for axis, keepdims, last in itertools.product((0, -1), (0, 1), (0, 1)):
        Node(name, x, axis=axis, keepdims=keepdims, select_last_index=last).matches_each()


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product((0, 1), (0, 1))))
def test_running_totals(exclusive, reverse):
    attributes = {"exclusive": exclusive, "reverse": reverse}
    Node("CumSum", np.float32([1, 2, 1e30, 3, 4]), 0, **attributes).matches_each()
    Node("CumSum", normal(0, 2), 0, **attributes).matches_each()
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    Node("CumSum", x, -1, **attributes).matches_each()
    Node("CumProd", x, 1, opset=26, **attributes).matches_each()


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("ReduceSum", [normal(2), [1]], "axis 1 is out of range"),
        ("CumSum", [normal(2), -2], "axis -2 is out of range"),
        ("ArgMax", [normal(0)], "axis 0 is empty"),
    ],
)
def test_refusals(name, inputs, message):
    with pytest.raises(FlowrtError, match=message):
        evaluate(name, *inputs)
