import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.spatial.convolution import conv_transpose
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution.transposed import convolve_transposed, pack_transposed
from tests.kernels.simd.images import images, normal, small_sizes, spoil, window_attributes


def check(run, rng, x, w, group=1, **attributes):
    bias = normal(rng, group * w.shape[1]) if rng.integers(2) else None
    with np.errstate(invalid="ignore"):
        expected = conv_transpose(x, w, bias, group=group, **attributes)
    filters = pack_transposed(w, Window.from_attributes(attributes, w.shape[2:]), group)
    sizes = {name: attributes.get(name) for name in ("output_padding", "output_shape")}
    y = run(convolve_transposed, x, filters, bias=bias, **sizes)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(y, expected, rtol=0, atol=5e-6 * largest, strict=True)


@pytest.mark.parametrize("rank", [1, 2])
def test_every_small_size_with_nan_and_infinities(run, rng, rank):
    for channels, filters, *size in small_sizes(rng, 2 + rank):
        group, (kernel, attributes) = int(rng.choice([1, 1, 3])), window_attributes(rng, size)
        if min(size) < 9:
            attributes.pop("pads", None)
        extra = ["output_padding", "output_shape"][rng.integers(2)]
        attributes[extra] = tuple(rng.integers(0, 3 if "pad" in extra else 70, rank).tolist())
        x = spoil(rng, images(rng, 2, group * channels, *size))
        check(run, rng, x, normal(rng, group * channels, filters, *kernel), group, **attributes)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 64, 300), (64, 40, 16), {"strides": (8,), "pads": (4, 4)}),
        ((1, 22, 100), (22, 1, 400), {"strides": (100,)}),
        ((1, 50, 90), (50, 1, 3), {"group": 50, "strides": (2,), "output_padding": (1,)}),
        ((1, 9, 30), (9, 1, 1), {"group": 9}),
        ((2, 24, 20, 100), (24, 24, 2, 2), {"strides": (2, 2)}),
        ((2, 32, 9, 7), (32, 64, 4, 4), {"strides": (2, 2), "pads": (1, 1, 1, 1)}),
        ((1, 12, 5, 6), (12, 2, 6, 2), {"strides": (2, 1), "group": 3, "output_padding": (1, 0)}),
        ((0, 3, 4, 4), (3, 2, 2, 2), {}),
        ((1, 3, 0, 4), (3, 2, 3, 3), {}),
    ],
)
def test_large_and_empty_sizes(run, rng, x, w, options):
    check(run, rng, images(rng, *x), normal(rng, *w), **options)


def test_an_infinite_weight_reaches_only_its_own_results(run, rng):
    w = normal(rng, 3, 2, 4)
    w[1, 0, 0] = np.inf
    check(run, rng, images(rng, 1, 3, 7), w, strides=(2,))


def test_mistakes_are_named(run, rng):
    x, filters = normal(rng, 1, 4, 5), pack_transposed(normal(rng, 4, 2, 3), Window.of((3,)))
    with pytest.raises(ValueError, match="need 4 input channels"):
        run(convolve_transposed, x[:, :3], filters)
    with pytest.raises(ValueError, match=r"bias must have shape \[2\], got \[5\]"):
        run(convolve_transposed, x, filters, bias=x[0, 0])
