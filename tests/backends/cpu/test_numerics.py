"""Results that models divide by or compare are exact, and long sums do not drift."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.simd.kernels.convolution import winograd
from tests.support import assert_match, normal, parse, run

LONG = 2**20 + 3
CONV = "g (float[1,32,H,W] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }"


def with_hole(x):
    x[..., 3:9, 2:7] = 0
    return x


@pytest.mark.parametrize("size", [(12, 12), (7, 9), (60, 61)])
def test_a_window_of_zeros_gives_zero_with_trained_weights(size):
    w = normal(32, 32, 3, 3)
    assert winograd.suits(w)
    feeds = {"x": with_hole(1000 * normal(1, 32, *size))}
    [y], [plain] = run(parse(CONV, w=w), feeds), run(parse(CONV, w=w), feeds, optimize=False)
    assert (plain == 0).any()
    assert_array_equal(y == 0, plain == 0)
    assert_match([y], [plain])


@pytest.mark.parametrize("masked", [np.s_[:, :, 2], np.s_[:, :, 1:, 1:], np.s_[:16, 16:]])
def test_a_masked_filter_gives_exact_zeros(masked):
    w, x = normal(32, 32, 3, 3), with_hole(normal(1, 32, 20, 20))
    w[masked], x[:, :16, 12:] = 0, 0
    [y], [plain] = (run(parse(CONV, w=w), {"x": x}, optimize=on) for on in (True, False))
    assert_array_equal(y == 0, plain == 0)


def test_a_window_of_zeros_still_gets_its_epilogue():
    text = """g (float[1,32,12,12] x, float[1,32,12,12] r) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)  s = Add(c, r)  y = Tanh(s) }"""
    model = parse(text, w=normal(32, 32, 3, 3) / 20, b=normal(32))
    feeds = {"x": with_hole(normal(1, 32, 12, 12)), "r": normal(1, 32, 12, 12, seed=1)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize(
    "filters",
    [
        np.ones,
        lambda shape: np.rint(30 * normal(*shape)),
        lambda shape: np.sign(normal(*shape)) / 4,
    ],
)
@pytest.mark.parametrize("designed", [slice(None), slice(5, 6)])
def test_a_convolution_that_counts_is_exact(filters, designed):
    w = normal(32, 32, 3, 3, seed=2)
    w[designed] = filters(w[designed].shape)
    feeds = {"x": (normal(1, 32, 28, 28) > 0).astype(np.float32)}
    [y], [plain] = run(parse(CONV, w=w), feeds), run(parse(CONV, w=w), feeds, optimize=False)
    assert_array_equal(y[:, designed], plain[:, designed])


NORMS = [
    "LayerNormalization<axis=2, epsilon={}>(x, one)",
    "InstanceNormalization<epsilon={}>(x, ones, zeros)",
    "GroupNormalization<num_groups=2, epsilon={}>(x, ones, zeros)",
]


def normalize(norm, epsilon, x):
    ones = np.ones(6, np.float32)
    text = f"g (float[N,6,H,W] x) => (y) {{ y = {norm.format(epsilon)} }}"
    return run(parse(text, 21, one=ones[:1], ones=ones, zeros=0 * ones), {"x": x})[0]


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("size", [(1, 3), (7, 11), (333, 301)])
def test_a_constant_normalizes_to_zero(norm, layout, size):
    values = np.float32([0.1, 1234.567, -3e-7, 7e20, 3e38, 0])
    x = layout(values[:, None, None, None] * np.ones((6, *size), np.float32))
    for epsilon in ("1e-12", "0.0"):
        assert not normalize(norm, epsilon, x).any()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("scale", [2.0**100, 2.0**-100])
def test_a_norm_does_not_depend_on_the_scale(norm, layout, scale):
    x = layout(normal(2, 6, 5, 7))
    assert_match([normalize(norm, "0.0", x * scale)], [normalize(norm, "0.0", x)], 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", [3, 100, 9000])
def test_the_mean_of_equal_terms_is_exact(axis, count):
    values = normal(70)
    x = np.ascontiguousarray(np.moveaxis(np.tile(values, (count, 1)), 0, axis))
    text = f"g (float[A,B] x) => (y) {{ y = ReduceMean<axes=[{axis}], keepdims=0>(x) }}"
    assert_array_equal(run(parse(text, 17), {"x": x})[0], values)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("right", ["w", "b", "t"])
def test_a_long_product_does_not_drift(rows, right):
    w = np.full((LONG, 2), 0.1, np.float32)
    text = f"""g (float[M,K] a, float[K,2] b, float[2,K] c) => (y) {{
        t = Transpose(c)  y = MatMul(a, {right}) }}"""
    feeds = {"a": np.ones((rows, LONG), np.float32), "b": w, "c": w.T.copy()}
    assert_allclose(run(parse(text, w=w), feeds)[0], LONG / 10, rtol=5e-5)


def test_a_long_softmax_sums_to_one():
    x = np.tile(np.float32([0, -2.3]), 4 * LONG)
    [y] = run(parse("g (float[N] x) => (y) { y = Softmax(x) }"), {"x": x})
    assert_allclose(y.sum(dtype=np.float64), 1, rtol=1e-5)


@pytest.mark.parametrize("size", [(1, LONG), (LONG, 1), (1024, 1024)])
def test_a_large_window_does_not_drift(size):
    text = f"g (float[1,2,H,W] x) => (y) {{ y = AveragePool<kernel_shape={list(size)}>(x) }}"
    assert_allclose(run(parse(text), {"x": np.full((1, 2, *size), 0.1, np.float32)})[0], 0.1, 5e-5)


@pytest.mark.parametrize(("op", "reduce"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_pool_visits_only_the_cells_that_exist(op, reduce):
    x, side = normal(1, 5, 7, 7), [10**8] * 2
    text = f"""g (float[1,5,7,7] x) => (y) {{
        y = {op}<kernel_shape={side}, strides={side}, ceil_mode=1>(x) }}"""
    assert_match(run(parse(text), {"x": x}), [reduce(x, axis=(2, 3), keepdims=True)])


def test_a_convolution_s_memory_does_not_follow_its_strides():
    text = f"""g (float[1,3,5,5] x) => (y) {{
        y = Conv<pads={[2**40] * 4}, strides={[2**40] * 2}>(x, w) }}"""
    model, feeds = parse(text, w=normal(4, 3, 3, 3)), {"x": normal(1, 3, 5, 5)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("kernels", ["vector", "numpy"])
@pytest.mark.parametrize("value", [0.1, 12345.678, 3e38])
def test_the_global_average_of_equal_cells_is_exact(kernels, value):
    model = parse("g (float[2,3,7,11] x) => (y) { y = GlobalAveragePool(x) }")
    [y] = run(model, {"x": np.full((2, 3, 7, 11), value, np.float32)}, kernels=kernels)
    np.testing.assert_array_equal(y, np.full((2, 3, 1, 1), value, np.float32), strict=True)
