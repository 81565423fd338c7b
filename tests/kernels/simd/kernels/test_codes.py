"""Kernels on integer codes give the very bytes of their NumPy twins, in any layout."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrt_kernels.ops.internal.tables import every_code, lookup
from flowrt_kernels.ops.microsoft import qlinear
from flowrt_kernels.ops.quantization.quantize import dequantize_linear, quantize_linear
from flowrt_kernels.ops.spatial import pooling, resize
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.registry import require_operator
from flowrt_kernels.simd.kernels.quantized import pointwise, pool
from flowrt_kernels.simd.kernels.quantized.requantize import encoding_of
from flowrt_kernels.simd.kernels.quantized.resize import resize_bytes
from flowrt_kernels.simd.kernels.quantized.softmax import softmax, weight_planes
from tests.kernels.simd.images import images, small_sizes, spoil, window_attributes

BYTES = pytest.mark.parametrize("dtype", [np.dtype(np.uint8), np.dtype(np.int8)])


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def code_images(rng, dtype, batch, channels, *size):
    """In one of several layouts, as `images` gives floats."""
    layout = rng.integers(4)
    if layout == 0:
        return codes(rng, dtype, batch, channels, *size)
    x = np.moveaxis(codes(rng, dtype, batch, *size, channels + 3 * (layout == 1)), -1, 1)
    return x[:, :channels, ..., :: -1 if layout == 2 else 1]


def scaling(rng, dtype, *shape):
    """Half of the scales are powers of two, with which results tie."""
    scale = 2.0 ** rng.uniform(-6, -3, shape).round(rng.choice([0, 9]))
    return np.asarray(scale, np.float32), codes(rng, dtype, *shape)


@pytest.mark.parametrize("dtype", [*map(np.dtype, ["u1", "i1", "u2", "i2"])])
def test_quantizing_and_dequantizing(run, rng, dtype):
    for shape in [*small_sizes(rng, 4)[::3], [1, 3, 70, 71], [2, 0, 3, 3]]:
        x = images(rng, *shape)
        x[...] = np.round(x * 200) / 64 * rng.choice([1, 300])
        axis = rng.integers(5)
        along = shape[axis : axis + 1]
        scale, zero = scaling(rng, dtype, *along)
        spread = [p.reshape(along + [1] * (3 - axis)) for p in (scale, zero)]
        expected = quantize_linear(spoil(rng, x), scale, zero, axis=axis)
        same(run(pointwise.quantize, x, *spread), expected)
        y = code_images(rng, dtype, *shape)
        same(run(pointwise.dequantize, y, *spread), dequantize_linear(y, scale, zero, axis=axis))


@BYTES
def test_quantizing_into_channels_last(run, rng, dtype):
    for channels, pixels in [*small_sizes(rng, 2), (3, 5000), (300, 40), (0, 3), (3, 0)]:
        x = spoil(rng, rng.standard_normal((2, channels, pixels + 1), np.float32))[..., :pixels]
        scale, zero = scaling(rng, dtype)
        y = run(pointwise.quantize_images, x, scale.item(), encoding_of(zero), dtype)
        same(y, quantize_linear(x, scale, zero))


@BYTES
@pytest.mark.parametrize("name", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(run, rng, dtype, name):
    twin, every = require_operator(name, "com.microsoft").kernel, every_code(dtype)
    pairs = [(every, every[:, None])] * 20 + [(np.broadcast_to(every[:1], 70), every[5:6])]
    for shape in small_sizes(rng, 4)[::3]:
        other = np.where(rng.integers(2, size=4), shape, 1).tolist()
        pair = code_images(rng, dtype, *shape), code_images(rng, rng.choice(["u1", "i1"]), *other)
        pairs += [pair, (pair[1].view(dtype), pair[0])]
    for a, b in pairs:
        left, right, (scale, zero) = (scaling(rng, x.dtype) for x in (a, b, a))
        decodings = tuple(
            pointwise.Decoding(np.iinfo(z.dtype).min, z.item(), s.item()) for s, z in (left, right)
        )
        result = scale.item(), encoding_of(zero), name == "QLinearMul"
        y = run(pointwise.combine, a, b, decodings, *result)
        same(y, twin(a, *left, b, *right, scale, zero))


@BYTES
def test_tables(run, rng, dtype):
    table = codes(rng, np.int8, 256)
    inputs = [code_images(rng, dtype, *shape) for shape in small_sizes(rng, 4)[::3]]
    for x in [*inputs, codes(rng, dtype), np.broadcast_to(codes(rng, dtype, 3, 1), (3, 99))]:
        same(run(pointwise.look_up, x, table), lookup(x, table))


def averaging(rng, dtype):
    (x_scale, x_zero), (y_scale, y_zero) = scaling(rng, dtype), scaling(rng, dtype)
    parameters = pool.Averaging(x_zero.item(), (x_scale / y_scale).item(), encoding_of(y_zero))
    return parameters, (x_scale, x_zero, y_scale, y_zero)


@BYTES
def test_pooling(run, rng, dtype):
    for channels, *size in small_sizes(rng, 3):
        size = size[: rng.integers(1, 3)]
        x = code_images(rng, dtype, 2, channels * rng.choice([1, 9]), *size)
        kernel, attributes = window_attributes(rng, size)
        attributes |= {"kernel_shape": kernel, "ceil_mode": rng.integers(2)}
        window = Window.from_attributes(attributes, kernel)
        same(run(pool.max_pool, x, window), pooling.max_pool(x, **attributes))
        del attributes["dilations"]
        window, padding = Window.from_attributes(attributes, kernel), int(rng.integers(2))
        parameters, inputs = averaging(rng, dtype)
        expected = qlinear.qlinear_average_pool(x, *inputs, **attributes, count_include_pad=padding)
        same(run(pool.average_pool, x, window, parameters, padding), expected)


@BYTES
def test_means_and_global_maxima(run, rng, dtype):
    for shape in [*small_sizes(rng, 4), [2, 0, 3, 3], [2, 3, 0, 3]]:
        x = code_images(rng, dtype, *shape)
        axes = tuple(rng.choice(4, rng.integers(1, 5), replace=False).tolist())
        parameters, inputs = averaging(rng, dtype)
        expected = qlinear.qlinear_reduce_mean(x, *inputs, axes=axes)
        same(run(pool.mean, x, axes, parameters), expected)
        same(run(pool.global_max_of_codes, x), pooling.global_max_pool(x))


@pytest.mark.parametrize("channels", [1, 2])
def test_a_mean_whose_sum_passes_32_bits(run, channels):
    x, zero = np.full((9_000_000, channels), 251, np.uint8), np.array(0, np.uint8)
    y = run(pool.mean, x, [0], pool.Averaging(0, 1.0, encoding_of(zero)))
    assert y.tolist() == [[251] * channels]


@BYTES
def test_softmax(run, rng, dtype):
    for shape in [*small_sizes(rng, 3), [2, 3, 128], [2, 1, 1001], [1, 1, 2**20 + 70], [2, 3, 0]]:
        x = code_images(rng, dtype, *shape)
        x[...] = np.minimum(x, codes(rng, dtype))
        axis = 2 if shape[2] > 33 else int(rng.integers(-3, 3))
        scale, zero = scaling(rng, dtype)
        y_scale, y_zero = np.float32(1 / 256 / max(1, shape[2] // 33)), np.array(3, dtype)
        y = run(softmax, x, weight_planes(scale), axis, y_scale.item(), encoding_of(y_zero))
        same(y, qlinear.qlinear_softmax(x, scale, zero, y_scale, y_zero, opset=13, axis=axis))
        real = require_operator("Softmax").kernel(dequantize_linear(x, scale, zero), axis=axis)
        assert np.abs(y.astype(int) - quantize_linear(real, y_scale, y_zero)).max(initial=0) <= 1


@BYTES
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(run, rng, dtype, mode):
    method = resize.Method(mode, "half_pixel", "round_prefer_floor")
    for channels, height, width, *new in [*small_sizes(rng, 5)[::3], [3, 4, 4, 0, 4]]:
        x, sizes = (
            code_images(rng, dtype, 2, channels, height, width),
            np.array([2, channels, *new]),
        )
        plan = resize.plan_axes(x.shape, None, None, sizes, None, "stretch", method)
        y = run(resize_bytes, x, tuple(resize.passes(x.shape, plan, method)), method)
        same(y, resize.resize(x, None, None, sizes, mode=mode))
