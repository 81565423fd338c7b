"""Softmax and the normalizations, which work on one row at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.pointwise.activations import log_softmax as plain_log_softmax
from flowrt_kernels.simd.kernels.statistics.log_softmax import log_softmax
from flowrt_kernels.simd.kernels.statistics.norm import layer_norm
from flowrt_kernels.simd.kernels.statistics.softmax import softmax

WIDTHS = [*range(1, 34), 384, 1001, 50_257]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def plain_softmax(x, axis=-1):
    e = np.exp(x.astype("f8") - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def plain_norm(x, scale, bias=0, axes=-1, centered=True):
    x = x - x.mean(axes, "f8", keepdims=True) if centered else x.astype("f8")
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale + bias


def awkward_rows(rng, width):
    x = rng.standard_normal((9, width + 2), np.float32)[:, 2:] * 3
    for row, value in enumerate([np.nan, np.inf, -np.inf]):
        x[row, rng.integers(width)] = value
    x[3], x[4], x[5] = -np.inf, 0, x[5] + 100
    return x


@pytest.mark.parametrize("width", WIDTHS)
def test_softmax(run, rng, width):
    x = awkward_rows(rng, width)
    x[6], x[7] = np.finfo("f4").min, x[7] * 1e4
    assert_allclose(run(softmax, x), plain_softmax(x), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis(run, rng, axis):
    x = rng.standard_normal((5, 19, 3), np.float32)
    assert_allclose(run(softmax, x, axis), plain_softmax(x, axis), rtol=1e-5)


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("width", WIDTHS)
def test_normalization(run, rng, width, centered):
    x = awkward_rows(rng, width)
    scale, bias = rng.standard_normal((2, width), np.float32)
    for terms in [(scale, bias), (scale,)]:
        y = run(layer_norm, x, *terms, centered=centered)
        assert_allclose(y, plain_norm(x, *terms, centered=centered), rtol=1e-5, atol=1e-4)


def test_normalization_over_several_axes_with_broadcast_terms(run, rng):
    x, scale, bias = (rng.standard_normal(s, np.float32) for s in [(7, 5, 3), (1, 5, 1), (7,)])
    y = run(layer_norm, x.T, scale, bias, axis=1)
    assert_allclose(y, plain_norm(x.T, scale, bias, (1, 2)), atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_tensors(run, shape):
    x = np.zeros(shape, "f4")
    assert run(softmax, x).shape == run(layer_norm, x, np.ones(shape[1], "f4")).shape == shape


def test_mistakes_are_named(run):
    x = np.zeros((2, 3), "f4")
    with pytest.raises(ValueError, match=r"float32\[2,3\] has no axis 2"):
        run(softmax, x, 2)
    with pytest.raises(ValueError, match=r"does not broadcast to the normalized axes \[3\]"):
        run(layer_norm, x, x)
    with pytest.raises(ValueError, match=r"float32\[2\] does not broadcast to \[3\]"):
        run(layer_norm, x, x[0], x[:, 0])


def test_log_softmax_keeps_the_digits_of_results_near_zero(run, rng):
    rows = [rng.standard_normal((3, width), np.float32) * 20 for width in (*range(35), 40_000)]
    edges = [[0, -30, -np.inf], [1, 1, -40], [0, np.nan, 1], [np.inf, 0, 1], [-np.inf] * 3]
    for x in (*rows, np.float32(edges)):
        for axis in (0, 1):
            with np.errstate(all="ignore"):
                expected = plain_log_softmax(x, axis=axis)
            y = run(log_softmax, x, axis)
            np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-37, strict=True)
