import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, draw, floats
from tests.support import normal


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pools(name, extra, seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    attributes = {"kernel_shape": draw(rng, 2, 4, rank), "strides": draw(rng, 1, 2, rank)}
    if seed % 4:
        attributes |= {"pads": draw(rng, 0, 1, 2 * rank), "dilations": draw(rng, 1, 2, rank)}
        attributes |= {"strides": draw(rng, 1, 3, rank), "ceil_mode": seed % 2}
    else:
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    x = np.round(2 * normal(2, 3, *draw(rng, 7, 10, rank)))  # rounded, for ties
    Node(name, x, **attributes, **extra).matches()


@pytest.mark.parametrize("name", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4), (2, 1, 2, 3, 4)])
def test_global_pools(name, shape):
    Node(name, normal(*shape), opset=21).matches()


@pytest.mark.parametrize("lowest", [np.int8(-128), np.uint8(0), np.float16("-inf")])
def test_padding_never_wins_even_a_tie(lowest):
    x = np.full((1, 1, 2), lowest)
    y, indices = compute("MaxPool", x, kernel_shape=(2,), pads=(1, 1), outputs=2)
    assert (y.tolist(), indices.tolist()) == ([[[lowest] * 3]], [[[0, 0, 1]]])


def test_nan_wins_the_max():
    y, indices = compute("MaxPool", floats([[1, np.nan, 3]]), kernel_shape=(3,), outputs=2)
    assert np.isnan(y.item())
    assert indices.item() == 1


def test_a_half_precision_sum_does_not_overflow():
    x = np.full((1, 1, 4), 60000, np.float16)
    assert compute("AveragePool", x, kernel_shape=(4,))[0].item() == 60000
    assert compute("GlobalAveragePool", x)[0].item() == 60000


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool", "LpPool"])
def test_empty_results(name):
    assert compute(name, normal(0, 2, 4), kernel_shape=(2,))[0].shape == (0, 2, 3)
    assert compute(name, normal(1, 2, 1), kernel_shape=(2,))[0].shape == (1, 2, 0)


@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (2, 3, 5, 7)])
def test_unpooling_puts_the_peaks_back(shape):
    x, window = normal(*shape), {"kernel_shape": (2, 2), "strides": (2, 2)}
    peaks, indices = compute("MaxPool", x, outputs=2, **window)
    (y,) = compute("MaxUnpool", peaks, indices, shape if shape[2] % 2 else None, **window)
    np.testing.assert_array_equal(y, np.where(np.isin(x, peaks), x, 0))


@pytest.mark.parametrize("index", [-1, 2])
def test_unpooling_refuses_an_index_outside(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        compute("MaxUnpool", floats([[1]]), [[[index]]], kernel_shape=(2,))


def test_the_overhang_of_ceil_mode_is_not_padding():
    attributes = {"kernel_shape": (2,), "strides": (2,), "ceil_mode": 1, "count_include_pad": 1}
    assert compute("AveragePool", floats([[1, 3, 8]]), **attributes)[0].tolist() == [[[2, 8]]]


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "VALID", "ceil_mode": 1},
        {"auto_pad": "VALID", "pads": (2, 2)},
        {"auto_pad": "SAME_UPPER", "pads": (2, 2)},
    ],
    ids=str,
)
def test_auto_pad_with_other_attributes(name, attributes):
    Node(name, normal(2, 1, 6), kernel_shape=(3,), strides=(2,), **attributes).matches()
