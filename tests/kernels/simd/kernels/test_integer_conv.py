import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrt_kernels.ops.quantization.products import conv_integer
from flowrt_kernels.ops.quantization.quantize import encode
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.pointwise.activation import RELU
from flowrt_kernels.simd.kernels.quantized.conv import convolve_codes, pack_code_filters
from flowrt_kernels.simd.kernels.quantized.requantize import (
    Addition,
    codes_output,
    encoding_of,
    floats_output,
)
from tests.kernels.simd.images import normal, small_sizes, window_attributes

TYPES = [np.dtype(np.uint8), np.dtype(np.int8)]
ADDED, FLOATS, SUMS = 1, 2, 3


def codes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def code_images(rng, dtype, batch, channels, *size):
    """In one of several layouts: either order of axes, with gaps, or reversed."""
    layout = rng.integers(5)
    if layout == 0:
        return codes(rng, dtype, batch, channels, *size)
    x = np.moveaxis(codes(rng, dtype, batch, *size, channels + 3 * (layout == 1)), -1, 1)
    return x[:, :channels, ..., ::-1] if layout == 2 else x[:, :channels]


def random_weights(rng, *shape):
    """Codes, and a zero point that is the middle code, any one code, or one for each filter."""
    dtype = TYPES[rng.integers(2)]
    middle = np.array(128 * (dtype == np.uint8), dtype)
    zeros = middle, middle, codes(rng, dtype), codes(rng, dtype, shape[0])
    return codes(rng, dtype, *shape), zeros[rng.integers(4)]


def sums_of(x, w, x_zero, w_zero, **attributes):
    return conv_integer(lambda make: make(), x, w, x_zero, w_zero, **attributes)


def check(run, rng, x, w, w_zero, group=1, kinds=4, **attributes):
    """With a random bias and zero point, to codes, codes with a residual, floats or sums."""
    zero = codes(rng, x.dtype) if rng.integers(4) else None
    bias = rng.integers(-9999, 9999, len(w), np.int32) if rng.integers(3) else None
    per_filter = (-1, *[1] * (x.ndim - 2))
    sums = sums_of(x, w, zero, w_zero, group=group, **attributes)
    sums = sums if bias is None else sums + bias.reshape(per_filter)
    factors = (rng.uniform(20, 90, len(w)) / (1 + sums.std())).astype(np.float32)
    steps = sums.astype(np.float32) * factors.reshape(per_filter)
    filters = pack_code_filters(w, w_zero, Window.from_attributes(attributes, w.shape[2:]), group)
    kind, dtype, residual = rng.integers(kinds), TYPES[rng.integers(2)], None
    y_zero, other_zero, sum_zero = codes(rng, dtype, 3, 1)
    if kind == SUMS:
        assert_array_equal(run(convolve_codes, x, filters, zero, bias), sums, strict=True)
        return
    if kind == FLOATS:
        residual = normal(rng, *sums.shape)
        expected = np.maximum(steps + factors.reshape(per_filter) + residual, 0)
    else:
        expected, addition = encode(steps, y_zero, dtype), None
    if kind == ADDED:
        residual, (a, b, c) = code_images(rng, dtype, *sums.shape), 1 + normal(rng, 3) ** 2
        total = (expected - y_zero.astype("f4")) * a + (residual - other_zero.astype("f4")) * b
        expected = encode(total / c, sum_zero, dtype)
        addition = Addition(a, b, other_zero.item(), c, encoding_of(sum_zero))

    def launch(tape, x, zero, bias, residual, factors):
        if kind == FLOATS:
            output = partial(floats_output, scale=factors, bias=factors, activation=RELU)
        else:
            codec = {"dtype": dtype, "encoding": encoding_of(y_zero), "addition": addition}
            output = partial(codes_output, factors=factors, **codec)
        return convolve_codes(tape, x, filters, zero, bias, residual, output)

    assert_array_equal(run(launch, x, zero, bias, residual, factors), expected, strict=True)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["dense", "pointwise", "grouped", "depthwise", "multiplied"])
def test_every_small_size(run, rng, kind, rank):
    for channels, filters, *size in small_sizes(rng, 4):
        kernel, attributes = window_attributes(rng, size[:rank])
        group = 1
        if kind == "pointwise":
            kernel, attributes, channels = (1,) * rank, {}, channels * int(rng.choice([1, 4, 4]))
        elif kind == "grouped":
            group = int(rng.integers(2, 7))
        elif kind != "dense":
            group, channels, filters = 2 * channels + 1, 1, 1 if kind == "depthwise" else 2
        dtype, batch = TYPES[rng.integers(2)], rng.integers(1, 3)
        x = code_images(rng, dtype, batch, group * channels, *size[:rank])
        w, zero = random_weights(rng, group * filters, channels, *kernel)
        check(run, rng, x, w, zero, group, **attributes)


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_usual_depthwise_kernels(run, rng, side, stride):
    for channels, *size in small_sizes(rng, 3):
        channels, dilation = 1 + channels * int(rng.integers(1, 7)), int(rng.integers(1, 3))
        x = code_images(rng, TYPES[rng.integers(2)], rng.integers(1, 3), channels, *size)
        pads = *rng.integers(0, 7, 2).tolist(), dilation * (side - 1), side - 1
        window = {"strides": (stride, stride), "dilations": (dilation, 1), "pads": pads}
        check(run, rng, x, *random_weights(rng, channels, 1, side, side), channels, 1, **window)


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((3, 45, 47), (70, 3, 7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
        ((1, 900), (40, 1, 80), {"strides": (4,)}),
        ((130, 17, 15), (100, 130, 3, 3), {"pads": (1, 1, 1, 1)}),
        ((256, 23, 21), (72, 256, 1, 1), {}),
        ((96, 37, 70), (96, 1, 5, 5), {"group": 96, "pads": (2, 2, 2, 2)}),
        ((40, 300), (40, 1, 31), {"group": 40, "dilations": (3,), "pads": (45, 45)}),
        ((64, 9, 9), (64, 4, 3, 3), {"group": 16, "pads": (1, 1, 1, 1)}),
        ((6, 5, 5), (6, 1, 3, 3), {"group": 6, "dilations": (99, 99), "pads": (99,) * 4}),
        ((6, 5, 5), (6, 1, 2, 2), {"group": 6, "strides": (2**40, 2**40)}),
    ],
)
@pytest.mark.parametrize("dtype", TYPES)
def test_many_blocks_and_wide_windows(run, rng, dtype, image, weights, attributes):
    for _ in range(3):
        x = code_images(rng, dtype, 2, *image)
        check(run, rng, x, *random_weights(rng, *weights), **attributes)


@pytest.mark.parametrize("group", [1, 64])
@pytest.mark.parametrize(("weight", "zero"), [(127, 0), (-128, 0), (127, -128), (-128, 127)])
def test_the_largest_products_do_not_saturate(run, group, weight, zero):
    x = np.full((1, 64, 4, 4), 255, np.uint8)
    w = np.full((64, 64 // group, 3, 3), weight, np.int8)
    filters = pack_code_filters(w, np.array(zero, np.int8), Window.of((3, 3)), group)
    assert (run(convolve_codes, x, filters) == 255 * (weight - zero) * w[0].size).all()


def test_ties_go_to_even_before_an_odd_zero_point_and_nan_is_the_lowest_code(run):
    x, w = np.arange(6, dtype=np.uint8).reshape(1, 1, 6), np.ones((3, 1, 1), np.int8)
    filters = pack_code_filters(w, np.zeros((), np.int8), Window.of((1,)))

    def launch(tape, x, factors):
        encoding = encoding_of(np.array(1, np.int8))
        output = partial(codes_output, dtype=w.dtype, factors=factors, encoding=encoding)
        return convolve_codes(tape, x, filters, make_output=output)

    y = run(launch, x, np.array([0.5, 1e30, np.nan], np.float32))
    assert y[0].tolist() == [[1, 1, 2, 3, 3, 3], [1, *[127] * 5], [-128] * 6]


def test_an_empty_batch_and_bad_operands(run, rng):
    w, zero = random_weights(rng, 4, 3, 2, 2)
    filters, x = pack_code_filters(w, zero, Window.of((2, 2))), codes(rng, TYPES[0], 1, 3, 5, 5)
    assert run(convolve_codes, x[:0], filters).shape == (0, 4, 4, 4)
    with pytest.raises(ValueError, match="channels"):
        run(convolve_codes, x[:, :2], filters)
    with pytest.raises(ValueError, match="must be one uint8"):
        run(convolve_codes, x, filters, np.zeros(2, np.uint8))
    with pytest.raises(ValueError, match=r"bias must have shape \[4\]"):
        run(convolve_codes, x, filters, None, np.zeros(3, np.int32))
    with pytest.raises(TypeError, match="suit one processor"):
        pickle.dumps(filters)
