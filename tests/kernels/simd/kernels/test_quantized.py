import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.ops.internal.int8_linear import int8_linear
from flowrt_kernels.ops.quantization.quantize import dynamic_quantize_linear
from flowrt_kernels.simd.kernels.pointwise import activation
from flowrt_kernels.simd.kernels.pointwise.quantize import dynamic_quantize
from flowrt_kernels.simd.kernels.products.int8_linear import int8_matmul, pack_int8
from flowrt_kernels.simd.kernels.products.integer_gemm import batched_integer_matmul, integer_matmul
from flowrt_kernels.simd.kernels.quantized.packing import pack_matrix
from flowrt_kernels.simd.kernels.quantized.requantize import floats_output

SIZES = [(1, 1030, 70), (2, 515, 33), (130, 770, 100), (450, 65, 40), (13, 2048, 9)]


def every_size(rng):
    small = zip(*(1 + rng.permutation(33 * 3) % 33 for _ in range(3)), strict=True)
    return [*(tuple(map(int, sizes)) for sizes in small), (0, 5, 5), *SIZES]


def codes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def centered(values, zero):
    return values.astype(int) - (0 if zero is None else zero)


def laid_out(rng, values):
    """The same values, with their axes in any order in memory, and perhaps with gaps."""
    order = rng.permutation(values.ndim)
    padded = np.pad(values.transpose(order), gap := int(rng.integers(2)))
    return padded[(slice(gap, -gap or None),) * values.ndim].transpose(np.argsort(order))


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_integer_sums_are_exact(run, rng, x_type, w_type):
    for m, k, n in every_size(rng):
        x, w = (laid_out(rng, v) for v in (codes(rng, x_type, m, k), codes(rng, w_type, k, n)))
        x_zero = codes(rng, x_type) if rng.integers(4) else None
        w_zero = [np.zeros((), w_type), codes(rng, w_type), codes(rng, w_type, n)][rng.integers(3)]
        bias = rng.integers(-999, 999, n, np.int32)
        got = run(integer_matmul, x, pack_matrix(w, w_zero), x_zero, bias)
        expected = centered(x, x_zero) @ centered(w, w_zero) + bias
        assert_array_equal(got, expected.astype(np.int32), strict=True)


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
def test_a_computed_right_side_is_exact(run, rng, x_type, w_type):
    stacks = [((), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((2,), ()), ((), (1, 1)), ((0,), (0,))]
    for m, k, n in [*every_size(rng), (3, 0, 4), (3, 4, 0)]:
        left, right = stacks[rng.integers(6) if k < 99 else 2]
        x, w = codes(rng, x_type, *left, m, k), codes(rng, w_type, *right, k, n)
        x_zero = codes(rng, x_type) if rng.integers(4) else None
        w_zero = [None, codes(rng, w_type), codes(rng, w_type, n)][rng.integers(3)]
        got = run(batched_integer_matmul, laid_out(rng, x), laid_out(rng, w), x_zero, w_zero)
        expected = centered(x, x_zero) @ centered(w, w_zero)
        assert_array_equal(got, expected.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "pair", [(64, 64), (64, 65), (-64, -64), (-65, -64), (127, -128), (1, 127)]
)
def test_the_largest_products_do_not_saturate(run, pair):
    w = np.tile(np.int8(pair)[:, None], (8, 3))
    x = np.tile(np.uint8([[255, 255], [255, 0], [0, 255]]), (3, 8))
    assert_array_equal(run(integer_matmul, x, pack_matrix(w, np.int8(0))), x.astype(int) @ w)


def scaled_product(tape, x, w, *floats):
    def output(tape, shape):
        return floats_output(tape, shape, *floats, activation.TANH)

    return integer_matmul(tape, x, w, output=output)


def test_scaled_sums_pass_through_the_epilogue(run, rng):
    for m, k, n in every_size(rng):
        x, w = codes(rng, np.uint8, m, k), codes(rng, np.int8, k, n)
        scale = rng.random([(), (n,)][rng.integers(2)], np.float32) / np.float32(20_000)
        bias, residual = rng.random(n, np.float32), rng.random((m, n), np.float32)
        got = run(scaled_product, x, pack_matrix(w, np.int8(0)), np.asarray(scale), bias, residual)
        assert_allclose(got, np.tanh((x.astype(int) @ w) * scale + bias + residual), atol=1e-5)


def test_int8_products_equal_their_twin(run, rng):
    for m, k, n in every_size(rng):
        x = rng.standard_normal((m, k), np.float32) + np.float32(rng.choice([0, 9, -9]))
        x[::2] = x[::2].round()
        x[::3, rng.integers(k)] *= np.float32(rng.choice([1, -50, 1e4]))
        x *= np.float32(rng.choice([0, 1e-42, 1e-20, 1, 1, 1, 1e30], (m, 1)))
        w, residual = rng.standard_normal((k, n), np.float32), rng.random((m, n), np.float32)
        w[:, 1:2], bias = 0, rng.random(n, np.float32)
        got = run(int8_matmul, laid_out(rng, x), pack_int8(laid_out(rng, w)), bias, residual)
        assert_array_equal(got, int8_linear(x, w, bias, residual), strict=True)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf])
def test_a_row_or_column_that_is_not_finite_gives_nan_and_leaves_the_others(run, rng, spoiler):
    x, w = rng.standard_normal((5, 70), np.float32), rng.standard_normal((70, 40), np.float32)
    expected = run(int8_matmul, x, pack_int8(w), activation=activation.RELU)
    x[1, 3] = x[1, 50] = x[4, 69] = w[9, 35] = spoiler
    expected[[1, 4]] = expected[:, 35] = np.nan
    assert_array_equal(run(int8_matmul, x, pack_int8(w), activation=activation.RELU), expected)


@pytest.mark.parametrize("spoiler", [None, 0.0, np.nan, np.inf, -np.inf])
def test_dynamic_quantization_is_exact(run, rng, spoiler):
    for size in (*range(34), *range(1500, 1508), 20_000):
        x = (rng.standard_normal((size, 3), np.float32) + rng.choice([0, 9, -9]).item()).T
        x = laid_out(rng, x)
        if spoiler is not None and size:
            x[(1, size // 2) if spoiler else ...] = spoiler
        with np.errstate(all="ignore"):
            expected = dynamic_quantize_linear(x)
        for got, wanted in zip(run(dynamic_quantize, x), expected, strict=True):
            assert_array_equal(got, wanted, strict=True)
