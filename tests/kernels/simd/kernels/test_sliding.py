import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.internal.fused import expanded_conv, fused_conv
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.kernels.convolution import sliding
from flowrt_kernels.simd.kernels.convolution.conv import convolve, pack_filters
from flowrt_kernels.simd.kernels.convolution.depthwise import pack_depthwise
from flowrt_kernels.simd.kernels.pointwise.activation import BY_OPERATOR, NONE
from flowrt_kernels.simd.kernels.products.gemm import pack
from tests.kernels.simd.images import images, normal, spoil

ROWS_OF_TAPS = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]


def layers(rng, taps, stride):
    """Windows with any height and padding, on images from one pixel to several bands."""
    for height, width in [*rng.integers(1, 24, (30, 2)).tolist(), (150, 70), (3, 4200)]:
        kernel, pads = (int(rng.integers(1, 6)), taps), rng.integers(0, 9, 4)
        pads[2:] += np.maximum(0, np.subtract(kernel, (height, width)))
        attributes = {"pads": tuple(pads.tolist()), "strides": (int(rng.integers(1, 4)), stride)}
        yield (height, width), kernel, attributes


def any_activation(rng):
    name = str(rng.choice(["", "Relu", "HardSwish", "Tanh"]))
    return name, BY_OPERATOR[name]() if name else NONE


@pytest.mark.parametrize(("taps", "stride"), ROWS_OF_TAPS)
def test_depthwise(run, rng, monkeypatch, taps, stride):
    calls, slide = [], sliding.slide
    monkeypatch.setattr(sliding, "slide", lambda *given: calls.append(slide(*given)))
    for size, kernel, attributes in layers(rng, taps, stride):
        channels, (name, activation) = LANES * int(rng.integers(1, 4)), any_activation(rng)
        x = spoil(rng, images(rng, rng.integers(1, 3), channels, *size))
        w, bias = normal(rng, channels, 1, *kernel), [None, normal(rng, channels)][rng.integers(2)]
        filters = pack_filters(w, Window.from_attributes(attributes, kernel), channels)
        with np.errstate(invalid="ignore"):
            expected = fused_conv(x, w, bias, group=channels, activation=name, **attributes)
        y = run(convolve, x, filters, bias=bias, activation=activation)
        assert_allclose(y, expected, atol=2e-5, strict=True)
    assert len(calls) == 2 * 32


@pytest.mark.parametrize(("taps", "stride"), ROWS_OF_TAPS)
def test_with_an_expansion(run, rng, taps, stride):
    def launch(tape, x, window, first, second):
        stages = [sliding.Stage(w, tape.constant(b), f) for w, b, f in (first, second)]
        return sliding.expand_and_slide(tape, x, window, *stages)

    for size, kernel, attributes in layers(rng, taps, stride):
        depth, channels = int(rng.integers(1, 20)), int(rng.integers(2, 70))
        x = images(rng, rng.integers(0, 3), depth, *size)
        point, w = normal(rng, channels, depth, 1, 1) / depth, normal(rng, channels, 1, *kernel)
        biases, (before, after) = normal(rng, 2, channels), (any_activation(rng) for _ in "ab")
        names = {"expansion_activation": before[0], "activation": after[0]}
        y = run(
            launch,
            x,
            Window.from_attributes(attributes, kernel),
            (pack(point[..., 0, 0].T), sliding.pad_bias(biases[0]), before[1]),
            (pack_depthwise(w), biases[1], after[1]),
        )
        expected = expanded_conv(
            x, point, biases[0], w, biases[1], group=channels, **names, **attributes
        )
        assert_allclose(y, expected, atol=3e-5, strict=True)
