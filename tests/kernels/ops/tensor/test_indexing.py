"""Operators that gather, scatter, select or make elements by index."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, floats
from tests.support import normal

X = normal(2, 3, 4)
WORDS = np.array([["b", "a"], ["", "c"], ["b", "a"]], object)
REPEATS = np.random.default_rng(0).integers(0, 2, (5, 2, 4))
NO_INDEX = np.zeros(0, np.int64)


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        ("Gather", [X, np.int32([[-1, 0], [2, 2]])], {"axis": -2}),
        ("Gather", [X[0, 0], np.int64(-4)], {}),
        ("Gather", [WORDS[0], np.int64(1)], {}),
        ("Gather", [WORDS, np.int64(1)], {"axis": 1}),
        ("Gather", [X[:0], NO_INDEX], {}),
        ("GatherElements", [X, np.array([[[-1, 0]]])], {"axis": 1}),
        ("GatherND", [X, np.array([1, -1, 2])], {}),
        ("GatherND", [X, np.array([[[1], [-1]], [[0], [2]]])], {"batch_dims": 1}),
        ("GatherND", [WORDS, np.array([0, 1])], {}),
        ("Scatter", [X[0], np.array([[2, 0]]), normal(1, 2)], {"opset": 10}),
        ("ScatterND", [X, np.array([1, -1]), normal(4)], {}),
        ("ScatterND", [WORDS, np.array([1, 0]), np.array("z", object)], {}),
        ("Compress", [X, np.array([False, True])], {"axis": -1}),
        ("Compress", [X, np.array([True, False, True])], {}),
        ("NonZero", [REPEATS], {}),
        ("NonZero", [floats(0, -0.0, np.nan)], {}),
        ("NonZero", [X[:0]], {}),
        ("TopK", [X], {"k": 2, "axis": 1, "outputs": 2, "opset": 9}),
        ("TopK", [X, np.array([0])], {"outputs": 2}),
        ("EyeLike", [X[0]], {"k": -1, "dtype": 7}),
        ("ConstantOfShape", [np.array([2, 0])], {}),
        ("ConstantOfShape", [NO_INDEX], {}),
        ("Range", np.int16([10, -3, -4]), {}),
        ("Range", np.int64([3, 3, 1]), {}),
        ("Range", floats(0, 1, 0.3), {}),
        ("Range", floats(0, 0.3, 0.1), {}),
        ("OneHot", [np.array([[0, -1], [3, -4]]), np.int64(3), floats(2, 5)], {"axis": 1}),
        ("OneHot", [floats(1, 2), floats(3), floats(0, 1)], {"axis": -2}),
    ],
)
def test_like_onnxruntime(name, inputs, settings):
    Node(name, *inputs, **settings).matches()


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_repeated_indices_accumulate(reduction):
    indices = np.array([[1, -3, 1], [0, 0, 2]])
    Node("ScatterElements", X[0], indices, normal(2, 3), axis=1, reduction=reduction).matches()
    Node("ScatterND", X[0], indices[..., None], normal(2, 3, 4), reduction=reduction).matches()


def test_narrow_floats_accumulate_in_float32():
    ones = np.ones(1000, ml_dtypes.bfloat16)
    (got,) = compute("ScatterElements", ones[:1] - ones[:1], [0] * 1000, ones, reduction="add")
    assert got.tolist() == [1000]


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integer_mean_rounds_down_and_does_not_overflow(dtype):
    top = np.iinfo(dtype).max
    x, updates = np.array([top, -1, 5], dtype), np.array([top - 1, 0], dtype)
    (got,) = compute("ScatterElements", x, [0, 1], updates, reduction="mean")
    assert got.tolist() == [top - 1, -1, 5]


def test_an_index_without_coordinates_addresses_the_whole_tensor():
    (got,) = compute("ScatterND", [1, 2], np.zeros((2, 0), int), [[1, 2], [3, 4]], reduction="add")
    assert got.tolist() == [5, 8]


def test_circular_cache_wraps_only_the_sequence_axis():
    cache, update = np.zeros((3, 2), int), [[1], [2], [3]]
    (got,) = compute("TensorScatter", cache, update, [0, 3, 4], axis=1, mode="circular")
    assert got.tolist() == [[1, 0], [0, 2], [3, 0]]


@pytest.mark.parametrize(
    ("largest", "length", "spread"), list(itertools.product([0, 1], [9, 200], [3, 9999]))
)
def test_top_k_ties_go_to_the_lower_index(largest, length, spread):
    x = np.random.default_rng(0).integers(0, spread, (3, length, 2))
    x[0, 0] = np.iinfo(np.int64).min
    Node("TopK", x, np.array([5]), axis=1, largest=largest, outputs=2).matches()


@pytest.mark.parametrize("length", [5, 100])
def test_top_k_ranks_nan_highest(length):
    x = np.arange(length, dtype=np.float32)
    x[1] = np.nan
    assert compute("TopK", x, [2], outputs=2)[1].tolist() == [1, length - 1]
    assert compute("TopK", x, [2], outputs=2, largest=0)[1].tolist() == [0, 2]


@pytest.mark.parametrize("x", [REPEATS, WORDS])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("ordered", [0, 1])
def test_unique(x, axis, ordered):
    Node("Unique", x, outputs=4, sorted=ordered, **axis).matches()


def test_range_is_exact_across_a_whole_integer_type():
    top = np.iinfo(np.int64).max
    assert compute("Range", -top, top, top)[0].tolist() == [-top, 0]


def test_one_hot_counts_from_the_end_only_since_opset_11():
    assert compute("OneHot", [-1], 2, [0, 1], opset=9)[0].tolist() == [[0, 0]]
    assert compute("OneHot", [-1], 2, [0, 1], opset=11)[0].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("Gather", [X, [2]]),
        ("Gather", [X[0, 0], -5]),
        ("Gather", [X[:, :0], [2]]),
        ("GatherElements", [X[0, 0], [4]]),
        ("GatherND", [X, [[0, -4]]]),
        ("ScatterND", [X, [[2]], X[:1]]),
        ("Compress", [X[0, 0], [False] * 4 + [True]]),
        ("TensorScatter", [X, X[:, :2], [0, 2]]),
    ],
)
def test_refuses_an_index_out_of_range(name, inputs):
    with pytest.raises(IndexError):
        compute(name, *inputs)


@pytest.mark.parametrize(
    ("name", "inputs", "settings", "message"),
    [
        ("Gather", [X, [True]], {}, "must be integers"),
        ("GatherElements", [X[0], [[0] * 5]], {}, "no larger"),
        ("GatherND", [X, [[0] * 4]], {}, "at most 3"),
        ("ScatterElements", [X[0, 0], [0, 1], floats(1)], {}, r"shape \[2\]"),
        ("ScatterND", [X, [[0]], X[:1]], {"reduction": "sum"}, "reduction must be"),
        ("TopK", [X, [5]], {}, "k must be"),
        ("Range", [0, 1, 0], {}, "cannot be 0"),
        ("Range", floats(0, np.inf, 1), {}, "finite"),
        ("ConstantOfShape", [[-1]], {}, "negative"),
        ("OneHot", [[0], 2, [0, 1, 2]], {}, "off_value"),
    ],
)
def test_refuses(name, inputs, settings, message):
    with pytest.raises(ValueError, match=message):
        compute(name, *inputs, **settings)
