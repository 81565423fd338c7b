import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.spatial.convolution import conv
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution.conv import convolve, pack_filters
from flowrt_kernels.simd.kernels.convolution.volume import convolve_volume, pack_volume
from flowrt_kernels.simd.kernels.convolution.winograd import tile_side
from flowrt_kernels.simd.kernels.pointwise import activation
from tests.kernels.simd.images import images, normal, small_sizes, spoil, window_attributes

ACTIVATIONS = [
    (activation.NONE, lambda x: x),
    (activation.RELU, lambda x: np.maximum(x, 0)),
    (activation.leaky_relu(0.25), lambda x: np.where(x < 0, x / 4, x)),
]


def check(run, rng, x, w, *, group=1, side=0, **attributes):
    """With a random epilogue."""
    bias = normal(rng, 2 * len(w))[::2] if rng.integers(3) else None
    kind, function = ACTIVATIONS[rng.integers(3)]
    residual = None
    with np.errstate(invalid="ignore"):
        expected = conv(x.astype("f8"), w.astype("f8"), bias, group=group, **attributes)
        if rng.integers(2):
            residual = images(rng, *(size if rng.integers(5) else 1 for size in expected.shape))
            expected += residual
    window = Window.from_attributes(attributes, w.shape[2:])
    if w.ndim == 5:
        launcher, filters = convolve_volume, pack_volume(w, window, bool(side), None)
    else:
        launcher, filters = convolve, pack_filters(w, window, group, side)
    y = run(launcher, x, filters, bias=bias, residual=residual, activation=kind)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(y, function(expected), rtol=0, atol=(2e-5 if side else 5e-6) * largest)
    assert y.shape == expected.shape


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["dense", "grouped", "depthwise"])
def test_every_small_size(run, rng, kind, rank):
    for channels, filters, *size in small_sizes(rng, 4):
        group = {"dense": 1, "grouped": int(rng.integers(2, 5)), "depthwise": channels}[kind]
        if kind == "depthwise":
            channels = filters = 1
        kernel, attributes = window_attributes(rng, size[:rank])
        x = images(rng, rng.integers(1, 4), group * channels, *size[:rank])
        w = normal(rng, group * filters, channels, *kernel)
        check(run, rng, x, w, group=group, **attributes)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("width", [2, 4, 8])
def test_narrow_groups_keep_to_their_own_channels(run, rng, width, rank):
    for group, *size in small_sizes(rng, 3):
        kernel, attributes = window_attributes(rng, size[:rank])
        x = images(rng, rng.integers(1, 3), group * width, *size[:rank]).copy()
        x[0, -1, ..., 0] = np.nan
        check(run, rng, x, normal(rng, group * width, width, *kernel), group=group, **attributes)


def test_volumes(run, rng):
    for channels, filters in small_sizes(rng, 2):
        size = rng.integers(1, 9, 3).tolist()
        kernel, attributes = window_attributes(rng, size)
        x = spoil(rng, images(rng, rng.integers(1, 3), channels, *size))
        check(run, rng, x, normal(rng, filters, channels, *kernel), **attributes)
    x, w = images(rng, 2, 20, 3, 9, 10), normal(rng, 40, 20, 3, 3, 3)
    check(run, rng, x, w, side=4, pads=(1,) * 6)


@pytest.mark.parametrize("weight", [1.0, np.inf])
def test_depthwise_filters_taller_than_the_image(run, rng, weight):
    x, w = images(rng, 2, 40, 2, 30), normal(rng, 40, 1, 5, 5)
    w[3, 0, 0, 0] = weight
    check(run, rng, x, w, group=40, pads=(2, 2, 2, 2))


@pytest.mark.parametrize("filters", [40, 256])
@pytest.mark.parametrize("weight", [1.0, np.inf])
def test_deep_filters_whose_taps_mostly_lie_in_the_padding(run, rng, filters, weight):
    x, w = images(rng, 2, 400, 9, 14), normal(rng, filters, 400, 3, 3)
    w[3, 5, 0, 0] = weight
    check(run, rng, x, w, dilations=(6, 6), pads=(6, 6, 6, 6))


@pytest.mark.parametrize(("group", "side"), [(1, 0), (1, 2), (1, 4), (64, 0), (256, 0)])
def test_results_with_gaps_between_their_pixels(run, rng, group, side):
    x, w = images(rng, 2, 256, 6, 7), normal(rng, 256, 256 // group, 3, 3)
    check(run, rng, x, w, group=group, side=side, pads=(1, 1, 1, 1))


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_at_every_small_size(run, rng, side):
    for channels, filters, *size in small_sizes(rng, 4):
        pads = tuple(rng.integers(min(size) < 3, 4, 4).tolist())
        x, w = (
            images(rng, rng.integers(1, 4), channels, *size),
            images(rng, filters, channels, 3, 3),
        )
        check(run, rng, x, w, side=side, pads=pads)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 3, 97, 101), (64, 3, 7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
        ((2, 3, 64, 48), (70, 3, 16, 16), {"strides": (16, 16)}),
        ((2, 70, 29, 30), (50, 70, 1, 1), {}),
        ((2, 70, 29, 30), (50, 70, 1, 1), {"strides": (2, 2)}),
        ((1, 300, 7, 7), (100, 300, 3, 3), {"pads": (1, 1, 1, 1)}),
        ((1, 1, 3000), (34, 1, 400), {"strides": (160,)}),
        ((1, 17, 2500), (3, 17, 2100), {}),
        ((1, 40, 1000), (40, 40, 11), {"dilations": (5,), "pads": (25, 25)}),
        ((2, 200, 30, 31), (200, 1, 7, 7), {"group": 200, "pads": (3, 3, 3, 3)}),
        ((1, 1030, 50), (1030, 1, 31), {"group": 1030, "pads": (30, 0)}),
        ((2, 40, 57, 55), (70, 40, 3, 3), {"side": 4, "pads": (1, 1, 1, 1)}),
        ((2, 70, 31, 33), (40, 70, 3, 3), {"side": 2}),
        ((3, 200, 30, 30), (170, 200, 3, 3), {"side": 4, "pads": (1, 1, 1, 1)}),
    ],
)
def test_large_sizes(run, rng, x, w, options):
    check(run, rng, images(rng, *x), normal(rng, *w), **options)


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (20, 1), (20, 2), (20, 20)])
def test_nan_and_infinity_spread_as_defined(run, rng, channels, group):
    x, w = spoil(rng, images(rng, 2, channels, 9, 8)), normal(rng, 20, channels // group, 3, 3)
    w[7, 0, 0, 0] = np.inf
    check(run, rng, x, w, group=group, pads=(1, 1, 1, 1), strides=(1, 2))


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_keeps_a_nan_within_its_tiles(run, rng, side):
    x, w = normal(rng, 2, 5, 18, 18), normal(rng, 6, 5, 3, 3)
    x[0, 1, 7, 7] = np.nan
    y = run(convolve, x, pack_filters(w, Window.of((3, 3)), 1, side))
    assert np.isnan(y[0, :, 5:8, 5:8]).all()
    y[0, :, 4:8, 4:8] = 0
    assert np.isfinite(y).all()


@pytest.mark.parametrize(("group", "side"), [(1, 0), (2, 0), (4, 0), (1, 4)])
@pytest.mark.parametrize("shape", [(0, 4, 5, 5), (2, 4, 0, 5), (2, 4, 5, 0)])
@pytest.mark.parametrize("pad", [1, 2])
def test_empty_inputs(run, rng, shape, pad, group, side):
    w = normal(rng, 4, 4 // group, 3, 3)
    check(run, rng, normal(rng, *shape), w, group=group, side=side, pads=(pad,) * 4)


def test_winograd_is_for_large_plain_layers():
    plain = Window.of((3, 3))
    assert tile_side((64, 64, 3, 3), plain, (56, 56)) == 4
    assert tile_side((64, 64, 3, 3), plain, None) == 4
    assert tile_side((512, 512, 3, 3), plain, (7, 7)) == 2
    assert tile_side((512, 512, 3, 3), plain, (2, 2)) == 0
    assert tile_side((512, 512, 3, 3), plain, (1, 100)) == 0
    assert tile_side((2048, 2048, 3, 3), plain, (56, 56)) == 0
    assert tile_side((64, 3, 3, 3), plain, (224, 224)) == 0
    assert tile_side((64, 64, 3, 3), Window.of((3, 3), (2, 2)), (56, 56)) == 0


def test_mistakes_are_named(run, rng):
    x, w, window = normal(rng, 1, 4, 5, 5), normal(rng, 6, 4, 3, 3), Window.of((3, 3))
    filters = pack_filters(w, window)
    with pytest.raises(ValueError, match=r"need 4 input channels \(group=1\), got 3"):
        run(convolve, x[:, :3], filters)
    with pytest.raises(ValueError, match="must have one rank"):
        run(convolve, x[0], filters)
    with pytest.raises(ValueError, match=r"window of \[3, 3\] must fit"):
        run(convolve, x[:, :, :2], filters)
    with pytest.raises(ValueError, match=r"bias must have shape \[6\], got \[5\]"):
        run(convolve, x, filters, bias=x[0, 0, 0])
    with pytest.raises(ValueError, match="does not broadcast"):
        run(convolve, x, filters, residual=x)
    with pytest.raises(ValueError, match="needs float32"):
        run(convolve, x.astype("f8"), filters)
    with pytest.raises(ValueError, match="expected float32 filters"):
        pack_filters(w[:0], window)
    with pytest.raises(ValueError, match=r"kernel is \[2, 2\]"):
        pack_filters(w, Window.of((2, 2)))
    with pytest.raises(ValueError, match="group must divide"):
        pack_filters(w, window, 4)
    with pytest.raises(ValueError, match="Winograd needs"):
        pack_filters(w, window, 2, 4)
    with pytest.raises(TypeError, match="pack it there"):
        pickle.dumps(filters)
