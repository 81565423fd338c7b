import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.ops.microsoft.blocks import round_blocks
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.simd.kernels.pointwise import activation
from flowrt_kernels.simd.kernels.products.block_gather import block_gather
from flowrt_kernels.simd.kernels.products.block_gemm import block_matmul
from flowrt_kernels.simd.kernels.products.block_weights import pack_blocks

LARGE = [(1, 1030, 70), (2, 515, 33), (130, 770, 100), (450, 65, 40), (13, 40, 256)]
SCALE_TYPES = np.float32, np.float16, ml_dtypes.bfloat16


def every_size(rng):
    small = zip(*(1 + rng.permutation(33) for _ in range(3)), strict=True)
    return [*(tuple(map(int, sizes)) for sizes in small), (0, 5, 5), (1, 7, 3), *LARGE]


def weights(rng, depth, columns, bits, size, fractions=True):
    """Packed weights with some kind of scale and zero point, and the matrix that they stand for."""
    shape = columns, -(-depth // size)
    codes = rng.integers(0, 256, (*shape, size * bits // 8), np.uint8)
    scales = rng.standard_normal(shape) / 2**bits
    scales = scales.astype(SCALE_TYPES[rng.integers(3)]).astype(np.float32)
    kinds = None, rng.integers(0, 2**bits, shape, np.uint8), rng.random(shape, np.float32) * 2**bits
    zeros = kinds[rng.integers(2 + fractions)]
    w = split_bytes(codes, bits).astype(np.float32)
    w = (w - (2 ** (bits - 1) if zeros is None else zeros[..., None])) * scales[..., None]
    pieces = np.split(codes, range(64, columns, 64))
    return pack_blocks(pieces, scales, zeros, depth, bits, size), w.reshape(columns, -1)[
        :, :depth
    ].T


@pytest.mark.parametrize("int8_rows", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("size", [16, 32, 512])
def test_products_pass_through_the_epilogue(run, rng, int8_rows, bits, size):
    for m, k, n in every_size(rng):
        packed, w = weights(rng, k, n, bits, size, fractions=not int8_rows)
        x = rng.standard_normal((m, k + 1), np.float32)[:, 1:]
        bias, residual = rng.random(n, np.float32), rng.random((m, n), np.float32)
        ending = {"bias": bias, "residual": residual, "activation": activation.leaky_relu(0.5)}
        got = run(block_matmul, x, packed, int8_rows=int8_rows, **ending)
        exact = (round_blocks(x, size) if int8_rows else x).astype(float) @ w + bias + residual
        assert_allclose(got, np.maximum(exact, exact / 2), atol=1e-5 * k**0.5)


def test_codes_may_choose_among_levels(run, rng):
    for m, k, n in every_size(rng):
        codes, levels = rng.integers(0, 256, (n, -(-k // 32), 16), np.uint8), rng.random(16, "f")
        scales, x = rng.random(codes.shape[:2], "f"), rng.standard_normal((m, k), "f")
        w = (levels[split_bytes(codes, 4)] * scales[..., None]).reshape(n, -1)[:, :k]
        got = run(block_matmul, x, pack_blocks([codes], scales, None, k, 4, 32, levels.tolist()))
        assert_allclose(got, x.astype(float) @ w.T, atol=1e-5 * k**0.5)


@pytest.mark.parametrize("int8_rows", [False, True])
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e30, 1e-42, 0])
def test_an_odd_value_stays_in_its_row(run, rng, int8_rows, rows, odd):
    packed, w = weights(rng, 70, 40, 4, 32, fractions=False)
    for place in (0, 21, 69):
        x = rng.standard_normal((rows, 70), np.float32)
        x[1], x[1, place] = 0, odd
        with np.errstate(invalid="ignore"):
            exact = (round_blocks(x, 32) if int8_rows else x) @ w
        got = run(block_matmul, x, packed, int8_rows=int8_rows)
        assert np.isfinite(got[1]).any() == np.isfinite(odd)
        assert_allclose(got, exact, 1e-5, 1e-4)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("code", "zero"), [(255, 0), (0, 255)])
@pytest.mark.parametrize("size", [32, 256])
def test_the_largest_byte_products_do_not_saturate(run, bits, code, zero, size):
    top, x = 2**bits - 1, np.float32([127, -127] * 4)[:7, None].repeat(size, 1)
    codes = np.full((3, 1, size * bits // 8), code, np.uint8)
    zeros = np.full((3, 1), zero & top, np.uint8)
    packed = pack_blocks([codes], np.ones((3, 1), np.float32), zeros, size, bits, size)
    got = run(block_matmul, x, packed, int8_rows=True)
    assert_array_equal(got, x[:, :3] * size * (top if code else -top))


@pytest.mark.parametrize(
    ("scale", "length"), [(0.1, 4), (1 + 2**-10, 2), (2.0**100, 2), (2.0**100 * (1 + 2**-10), 4)]
)
def test_only_what_is_needed_is_stored(scale, length):
    scales, middle = np.full((64, 1), scale, np.float32), np.full((64, 1), 8, np.uint8)
    packed = pack_blocks([np.zeros((64, 1, 16), np.uint8)], scales, middle, 32, 4, 32)
    assert sum(array.nbytes for array in packed.arrays) == 64 * (16 + length)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathered_columns_are_exact(run, rng, bits):
    for m, k, n in every_size(rng):
        packed, w = weights(rng, k, n, bits, 16 << int(rng.integers(3)))
        indices = rng.integers(-n - 2, n + 2, (2, m)).T
        inside = (indices >= -n) & (indices < n)
        expected = np.where(inside[..., None], w.T[indices % n], 0)
        assert_array_equal(run(block_gather, packed, indices), expected, strict=True)
