import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.ops.quantization.quantize import dynamic_quantize_linear
from flowrt_kernels.simd.kernels.pointwise import activation
from flowrt_kernels.simd.kernels.pointwise.quantize import dynamic_quantize
from flowrt_kernels.simd.kernels.products.integer_gemm import integer_matmul, pack_codes

SIZES = [(1, 1030, 70), (2, 515, 33), (130, 770, 100), (450, 65, 40)]


def every_size(rng):
    small = zip(*(1 + rng.permutation(33 * 3) % 33 for _ in range(3)), strict=True)
    return [*(tuple(map(int, sizes)) for sizes in small), (0, 5, 5), *SIZES]


def codes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_integer_sums_are_exact(run, rng, x_type, w_type):
    for m, k, n in every_size(rng):
        x, w = codes(rng, x_type, m, k + 1)[:, 1:], codes(rng, w_type, k, n)
        w = w // 2 if rng.integers(2) else w
        x_zero = codes(rng, x_type) if rng.integers(4) else None
        w_zero = [None, codes(rng, w_type), codes(rng, w_type, n)][rng.integers(3)]
        a, b = (v.astype(int) - (0 if z is None else z) for v, z in ((x, x_zero), (w, w_zero)))
        got = run(integer_matmul, x, pack_codes(w, w_zero), x_zero)
        assert_array_equal(got, (a @ b).astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "pair", [(64, 64), (64, 65), (-64, -64), (-65, -64), (127, -128), (1, 127)]
)
def test_the_largest_products_do_not_saturate(run, pair):
    w = np.tile(np.int8(pair)[:, None], (8, 3))
    x = np.tile(np.uint8([[255, 255], [255, 0], [0, 255]]), (3, 8))
    assert_array_equal(run(integer_matmul, x, pack_codes(w, None)), x.astype(int) @ w)


def test_scaled_sums_pass_through_the_epilogue(run, rng):
    for m, k, n in every_size(rng):
        x, w = codes(rng, np.uint8, m, k), codes(rng, np.int8, k, n)
        scale = rng.random([(), (n,)][rng.integers(2)], np.float32) / np.float32(20_000)
        bias, residual = rng.random(n, np.float32), rng.random((m, n), np.float32)
        ending = {"bias": bias, "residual": residual, "activation": activation.TANH}
        got = run(integer_matmul, x, pack_codes(w, None), scale=np.asarray(scale), **ending)
        assert_allclose(got, np.tanh((x.astype(int) @ w) * scale + bias + residual), atol=1e-5)


@pytest.mark.parametrize("spoiler", [None, 0.0, np.nan, np.inf, -np.inf])
def test_dynamic_quantization_is_exact(run, rng, spoiler):
    for size in (*range(34), 20_000):
        x = (rng.standard_normal((size, 3), np.float32) + rng.choice([0, 9, -9]).item()).T
        if spoiler is not None and size:
            x[(1, size // 2) if spoiler else ...] = spoiler
        with np.errstate(all="ignore"):
            expected = dynamic_quantize_linear(x)
        for got, wanted in zip(run(dynamic_quantize, x), expected, strict=True):
            assert_array_equal(got, wanted, strict=True)
