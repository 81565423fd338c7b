import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, floats
from tests.support import assert_match, normal


def parameters(*shape):
    return [*(normal(*shape, seed=seed) for seed in range(3)), np.abs(normal(*shape, seed=3))]


@pytest.mark.parametrize("opset", [7, 9, 15])
@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5), (2, 3, 3, 3)])
def test_batch_normalization(shape, opset):
    Node("BatchNormalization", normal(*shape), *parameters(3), opset=opset, epsilon=0.1).matches()


def test_batch_normalization_per_activation():
    Node("BatchNormalization", normal(2, 3, 4), *parameters(3, 4), opset=7, spatial=0).matches()


def test_batch_normalization_of_a_vector():
    (y,) = compute("BatchNormalization", floats(1, 5), *floats([2], [1], [1], [4]), epsilon=0)
    assert y.tolist() == [1, 5]


def test_batch_normalization_in_training():
    inputs = (normal(2, 3, 4), *parameters(3))
    Node("BatchNormalization", *inputs, training_mode=1, momentum=0.7, outputs=3).matches()
    old = compute("BatchNormalization", *inputs, opset=9, outputs=5)
    assert_match(old[:3], compute("BatchNormalization", *inputs, training_mode=1, outputs=3))
    assert_match(old[3:], [inputs[0].mean((0, 2)), inputs[0].var((0, 2))])


@pytest.mark.parametrize("shape", [(2, 6, 5), (1, 6, 2, 3, 4)])
def test_instance_and_group_normalization(shape):
    x = normal(*shape)
    Node("InstanceNormalization", x, *parameters(6)[:2], epsilon=0.1).matches()
    scale, bias = parameters(2)[:2]
    by_channel = (x, scale.repeat(3), bias.repeat(3))
    Node("GroupNormalization", *by_channel, num_groups=2).matches()
    by_group = compute("GroupNormalization", x, scale, bias, num_groups=2, opset=18)
    assert_match(by_group, compute("GroupNormalization", *by_channel, num_groups=2))


@pytest.mark.parametrize("axis", [-3, -1, 0, 1])
def test_normalizing_along_axes(axis):
    x = normal(2, 3, 4)
    scale, bias = parameters(*x.shape[axis:])[:2]
    Node("LayerNormalization", x, scale, bias, axis=axis, outputs=3).matches()
    Node("LayerNormalization", x, normal(3, 1), axis=axis).matches()
    Node("RMSNormalization", x, scale, axis=axis, opset=23).matches()
    Node("LpNormalization", x, axis=axis, p=1 + axis % 2, opset=21).matches()


def test_mean_variance_normalization():
    Node("MeanVarianceNormalization", normal(2, 3, 4, 5)).matches()
    (y,) = compute("MeanVarianceNormalization", floats([0, 0], [2, 2]), axes=(), epsilon=1)
    assert y.tolist() == [[-0.5, -0.5], [0.5, 0.5]]


@pytest.mark.parametrize("size", [1, 3, 5])
def test_lrn(size):
    Node("LRN", normal(2, 5, 3, 4), size=size, alpha=0.5, beta=0.6, bias=2.0).matches()


def test_an_even_lrn_window_leans_to_higher_channels():
    (y,) = compute("LRN", floats([1, 2, 4]), size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_match([y], [floats([1 / 5, 2 / 20, 4 / 16])])


@pytest.mark.parametrize("name", ["LayerNormalization", "InstanceNormalization"])
@pytest.mark.parametrize("pair", [floats(1e6, 1e6 + 2), np.float16([-6e4, 6e4])])
def test_variance_neither_cancels_nor_overflows(name, pair):
    one = np.ones(1, pair.dtype)
    assert_match(compute(name, [[pair]], one, 0 * one), [np.array([[[-1, 1]]], pair.dtype)])


def test_lp_normalization_of_zero_and_extreme_rows():
    (y,) = compute("LpNormalization", floats([0, 0], [3e30, 4e30], [3e-30, 4e-30]))
    assert_match([y], [floats([0, 0], [0.6, 0.8], [0.6, 0.8])])


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 2, 0, 2)])
@pytest.mark.parametrize(
    ("name", "count"),
    [("LayerNormalization", 2), ("InstanceNormalization", 2), ("BatchNormalization", 4)],
)
def test_empty_input(name, count, shape):
    assert compute(name, normal(*shape), *parameters(2)[:count])[0].shape == shape


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("BatchNormalization", [(1,)] * 4, {}, r"scale must have shape \[3\]"),
        ("BatchNormalization", [(3,)] * 4, {"outputs": 3}, "without training_mode"),
        ("InstanceNormalization", [(3,), (1,)], {}, "bias must have shape"),
        ("GroupNormalization", [(3,)] * 2, {"num_groups": 2}, "must divide"),
        ("LayerNormalization", [(2, 1, 4)], {}, "must broadcast"),
        ("LayerNormalization", [(5,)], {}, "must broadcast"),
        ("LayerNormalization", [(4,)], {"axis": 3}, "out of range"),
        ("LpNormalization", [], {"p": 3}, "1 or 2"),
    ],
)
def test_bad_input_is_refused(name, shapes, attributes, message):
    with pytest.raises(ValueError, match=message):
        compute(name, normal(1, 3, 4), *(normal(*shape) for shape in shapes), **attributes)
