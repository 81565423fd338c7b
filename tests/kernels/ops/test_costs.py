"""Work follows the data that exists. These sizes could not finish if it followed an attribute."""

import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, draw
from tests.support import assert_match, normal

FAR = 2**40
X = normal(2, 3, 4, 5)


def test_a_window_far_larger_than_the_image():
    window = {"kernel_shape": (FAR, FAR), "strides": (FAR, FAR), "ceil_mode": 1}
    for name in ("AveragePool", "MaxPool", "LpPool"):
        assert_match(compute(name, X, **window), compute(f"Global{name}", X), 1e-6)
    _, indices = compute("MaxPool", X, outputs=2, **window)
    assert np.array_equal(X.ravel()[indices], X.max((2, 3), keepdims=True))


def test_padding_is_counted_without_being_visited():
    window = {"kernel_shape": (FAR, FAR), "auto_pad": "SAME_UPPER", "count_include_pad": 1}
    sums = np.broadcast_to(X.sum((2, 3), keepdims=True), X.shape)
    assert_match(compute("AveragePool", X, **window), [sums / float(FAR**2)], 1e-6)


def test_an_axis_that_grows_is_pooled_after_one_that_shrinks():
    n = 2**20
    x = np.ones((1, 1, 1, n), np.float32)
    (y,) = Node("MaxPool", x, kernel_shape=(1, n), pads=(0, 0, n - 1, 0)).compute()
    assert y.shape == (1, 1, n, 1)
    assert y[0, 0, 0, 0] == 1


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("name", "extra"),
    [("MaxPool", {"outputs": 2}), ("AveragePool", {"count_include_pad": 1}), ("AveragePool", {})],
)
def test_windows_that_overhang_both_ends(name, extra, seed):
    rng = np.random.default_rng(seed)
    window = {"kernel_shape": draw(rng, 9, 12, 2), "strides": draw(rng, 1, 7, 2)}
    x = np.round(normal(1, 2, *draw(rng, 2, 6, 2)))
    Node(name, x, pads=draw(rng, 5, 8, 4), ceil_mode=seed % 2, **window, **extra).matches()


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_taps_far_outside_the_image(name):
    w = normal(3, 3, 3, 3)
    far = compute(name, X, w, dilations=(FAR, 1), pads=(FAR, 1, FAR, 0))
    assert_match(far, compute(name, X, w[:, :, 1:2], pads=(0, 1, 0, 0)), 1e-6)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_windows_far_apart(name):
    pads = (100, 98, 101, 100) if name == "Conv" else (100, 199, 199, 200)
    Node(name, X, normal(3, 3, 3, 3), strides=(100, 100), pads=pads).matches()


def test_col2im_into_far_padding():
    x, shapes = normal(1, 3, 4), [np.array([4]), np.array([3])]
    assert_match(compute("Col2Im", x, *shapes, dilations=(FAR,), pads=(FAR, FAR)), [x[:, 1:2]])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", ["AveragePool", "LpPool", "GlobalAveragePool", "GlobalLpPool"])
def test_a_million_terms_do_not_drift(name, order):
    x = np.full((1, 2, 2**20, 2), 0.1, np.float32, order)
    node = Node(name, x, kernel_shape=None if "Global" in name else x.shape[2:])
    node.inputs = [x]
    np.testing.assert_allclose(node.compute()[0], 0.1 * (2**10.5 if "Lp" in name else 1), 1e-6)


@pytest.mark.parametrize("name", ["LpPool", "GlobalLpPool"])
@pytest.mark.parametrize(
    ("size", "p"), [(1e200, 2), (1e-200, 2), (np.float32(1e30), 20), (np.float32(1e-30), 20)]
)
def test_a_norm_that_fits_its_type_neither_overflows_nor_vanishes(name, size, p):
    x = np.full((1, 1, 2, 2), size)
    (y,) = compute(name, x, p=p, kernel_shape=None if "Global" in name else (2, 2))
    np.testing.assert_allclose(y, size * 4 ** (1 / p), 1e-6)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 20])
def test_roi_align_merges_samples_that_read_one_cell(mode, sampling_ratio):
    boxes = np.float32([[1, 2, 38, 29], [-30, -20, 70, 50], [3, 3, 5, 4]])
    inputs = normal(2, 3, 30, 40) - 2, boxes, np.array([0, 1, 1])
    bins = {"output_height": 2, "output_width": 3}
    Node("RoiAlign", *inputs, opset=16, mode=mode, sampling_ratio=sampling_ratio, **bins).matches()


def test_roi_align_with_ten_billion_samples():
    inputs = np.ones_like(X), np.float32([[1, 1, 3, 3]]), np.array([0])
    (y,) = compute("RoiAlign", *inputs, sampling_ratio=10**5)
    np.testing.assert_allclose(y, np.ones((1, 3, 1, 1)), 1e-5)


def test_a_filter_far_wider_than_the_image_is_refused():
    inputs = normal(4), np.float32([0, 2**30]), np.float32([2**-30])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    with pytest.raises(ValueError, match="antialiasing may span"):
        compute("Resize", *inputs, mode="linear", antialias=1, **crop)
