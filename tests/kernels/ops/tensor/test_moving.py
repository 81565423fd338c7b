"""Operators that reshape, cut, join, pad or rearrange tensors."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, draw
from tests.support import normal

X = normal(2, 3, 4)
LARGEST, SMALLEST = np.iinfo(np.int64).max, np.iinfo(np.int64).min


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        ("Shape", [X], {"start": -9, "end": -1}),
        ("Shape", [X], {"start": 2, "end": 1}),
        ("Size", [X[:0]], {}),
        ("Reshape", [X, ints(0, -1, 2)], {}),
        ("Reshape", [X[:0], ints(3, 0, 4)], {"allowzero": 1}),
        ("Reshape", [X[:0], ints(-1, 12)], {}),
        ("Reshape", [X[:1, :1, :1], ints()], {}),
        ("Flatten", [X[:0]], {}),
        ("Flatten", [X], {"axis": 3}),
        ("Flatten", [X], {"axis": -3}),
        ("Squeeze", [X[:1, :, :1]], {}),
        ("Squeeze", [X[:1, :, :1], ints()], {}),
        ("Squeeze", [X[:1, :, :1], ints(0, 0)], {}),
        ("Squeeze", [X[:1, :, :1], ints(-1)], {}),
        ("Squeeze", [X[:1, :, :1]], {"axes": [0], "opset": 11}),
        ("Unsqueeze", [X, ints(-1, 1)], {}),
        ("Unsqueeze", [X], {"axes": [4, 0], "opset": 9}),
        ("Transpose", [X], {}),
        ("Transpose", [X], {"perm": [1, 2, 0]}),
        ("Expand", [X[:, :1], ints(2, 1, 5, 1)], {}),
        ("Expand", [X, ints(1)], {}),
        ("Expand", [X[:, :1], ints(0, 4)], {}),
        ("Tile", [X, ints(2, 1, 3)], {}),
        ("Tile", [X, ints(2, 0, 3)], {}),
        ("Concat", [X, X[:, :0], X[:, :2]], {"axis": -2}),
        ("Split", [X, ints(1, 0, 3)], {"axis": -1, "outputs": 3}),
        ("Split", [X], {"axis": 1, "outputs": 2, "num_outputs": 2}),
        ("Split", [X], {"axis": 2, "outputs": 2, "opset": 13}),
        ("Split", [X], {"axis": 1, "outputs": 2, "split": [2, 1], "opset": 11}),
        ("Slice", [X], {"starts": [1, -3], "ends": [99, -1], "axes": [0, 2], "opset": 9}),
        ("Pad", [X], {"pads": [0, 1, -1, 1, 0, 2], "value": 1.5, "opset": 10}),
        ("Pad", [X, ints(1, 2), None, ints(-2)], {}),
        ("Pad", [X[:0], ints(1, 0, 0, 1, 0, 0), np.float32(7)], {}),
        ("DepthToSpace", [normal(2, 8, 2, 3)], {"blocksize": 2}),
        ("DepthToSpace", [normal(2, 18, 2, 3)], {"blocksize": 3, "mode": "CRD"}),
        ("SpaceToDepth", [normal(2, 3, 4, 6)], {"blocksize": 2}),
        ("ReverseSequence", [X, ints(2, 0, 1)], {}),
        ("ReverseSequence", [X, ints(2, 3)], {"batch_axis": 0, "time_axis": 1}),
        ("Trilu", [X, np.int64(-1)], {}),
        ("Trilu", [X, np.int64(1)], {"upper": 0}),
    ],
)
def test_like_onnxruntime(name, inputs, settings):
    Node(name, *inputs, **settings).matches()


@pytest.mark.parametrize("size", [0, 1, 4])
def test_slice_follows_the_specified_clamping(size):
    x = np.arange(size)
    bounds = [SMALLEST, -5, -4, -1, 0, 1, 4, LARGEST]
    for start, end, step in itertools.product(bounds, bounds, [-3, -1, 1, 2]):
        first, last = (index + size if index < 0 else index for index in (start, end))
        top, bottom = (size, 0) if step > 0 else (size - 1, -1)
        expected = range(min(max(first, 0), top), min(max(last, bottom), top), step)
        (got,) = compute("Slice", x, ints(start), ints(end), None, ints(step))
        assert got.tolist() == list(expected), (start, end, step)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_crops_before_it_fills(mode):
    rng = np.random.default_rng(0)
    for _ in range(10):
        Node("Pad", normal(5, 6), ints(*draw(rng, -1, 2, 4)), mode=mode).matches()


def test_pad_may_crop_into_what_it_adds():
    assert compute("Pad", ints(1, 2, 3), ints(-4, 3), np.int64(9))[0].tolist() == [9, 9]


def test_center_crop_pad_puts_the_odd_cell_at_the_end():
    (got,) = compute("CenterCropPad", ints(1, 2, 3, 4)[None], ints(2, 1))
    assert got.tolist() == [[2], [0]]


def test_reshape_finds_the_free_size_of_an_empty_batch():
    assert compute("Reshape", X[:0], ints(0, -1))[0].shape == (0, 12)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(mode):
    x = normal(2, 8, 2, 3)
    (spread,) = compute("DepthToSpace", x, blocksize=2, mode=mode)
    assert np.array_equal(compute("SpaceToDepth", spread, blocksize=2, mode=mode)[0], x)


@pytest.mark.parametrize(
    "dtype", [object, bool, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_blank_cells_hold_the_types_own_zero(dtype):
    one, blank = ("a", "") if dtype is object else (1, 0)
    x = np.full((2, 2), one, dtype)
    assert compute("Trilu", x)[0].tolist() == [[one, one], [blank, one]]
    assert compute("Pad", x[0], ints(1, 0))[0].tolist() == [blank, one, one]
    assert compute("Pad", x[0], ints(1, 0), mode="edge")[0].tolist() == [one] * 3
    assert compute("Pad", x[0], ints(1, 0), x[0, :1])[0].tolist() == [one] * 3


@pytest.mark.parametrize(
    ("name", "operands", "settings"),
    [
        ("Identity", [], {}),
        ("Reshape", [ints(0, 0, 1, 1, -1)], {}),
        ("Squeeze", [], {}),
        ("Unsqueeze", [ints(0)], {}),
        ("Transpose", [], {}),
        ("Expand", [ints(2, 1, 1, 1)], {}),
        ("Slice", [ints(-1), ints(0), ints(2), ints(-2)], {}),
        ("Split", [], {"outputs": 2}),
    ],
)
def test_gives_a_view(name, operands, settings):
    for result in compute(name, X, *operands, **settings):
        assert not result.flags.writeable  # as the input is, and no copy would be


@pytest.mark.parametrize(
    ("name", "inputs", "settings", "message"),
    [
        ("Reshape", [X, ints(-2, 4)], {}, "single -1"),
        ("Reshape", [X, ints(0, 5)], {}, "cannot reshape"),
        ("Reshape", [X, ints(1, 1, 1, 0)], {}, "rank 3 does not have"),
        ("Reshape", [X[:0], ints(0, -1)], {"allowzero": 1}, "cannot both"),
        ("Flatten", [X], {"axis": 4}, "out of range"),
        ("Unsqueeze", [X, ints(0, -5)], {}, "distinct"),
        ("Expand", [X, ints(5)], {}, "do not broadcast"),
        ("Tile", [X, ints(2)], {}, "each of 3 axes"),
        ("Concat", [X, X.astype(np.float64)], {"axis": 0}, "same type"),
        ("Split", [X, ints(1, 2)], {"outputs": 2}, "add up to 2"),
        ("Split", [X], {"outputs": 2, "axis": 1}, "2 equal parts"),
        ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}, "step cannot be 0"),
        ("Slice", [X, ints(0, 0), ints(1)], {}, "equally long"),
        ("Pad", [X, ints(1, 1)], {}, "6 entries"),
        ("Pad", [X[0, 0], ints(1, 1)], {"mode": "mean"}, "mode must be"),
        ("Pad", [X[0, 0], ints(-3, -2)], {}, "negative"),
        ("Pad", [X[0, 0, :0], ints(1, 1)], {"mode": "edge"}, "empty axis"),
        ("DepthToSpace", [X[None]], {"blocksize": 2}, "multiple of 4"),
        ("ReverseSequence", [X, ints(3, 1, 1)], {}, "from 0 to 2"),
    ],
)
def test_refuses(name, inputs, settings, message):
    with pytest.raises(ValueError, match=message):
        compute(name, *inputs, **settings)
