import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.simd.kernels.products.batched import batched_matmul
from tests.kernels.simd.kernels.test_copy import scrambled


def operand(rng, *shape):
    x = scrambled(rng, shape, "f4")
    x[...] = rng.standard_normal(shape)
    return x


def test_every_small_size_in_any_layout(run, rng):
    for sizes in zip(*(rng.permutation(34 * 6) % 34 for _ in range(3)), strict=True):
        m, k, n = map(int, sizes)
        a, b = operand(rng, 2, rng.choice([m, 1, 2]), k), operand(rng, 2, k, n)
        assert_allclose(run(batched_matmul, a, b), a @ b, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 1, 5, 7), (4, 7, 6)),
        ((5, 7), (2, 1, 3, 7, 6)),
        ((7,), (2, 7, 6)),
        ((2, 5, 7), (7,)),
        ((7,), (7,)),
        ((0, 5, 7), (1, 7, 6)),
        ((2, 210, 300), (300, 150)),
        ((1, 700), (700, 531)),
        ((2, 129), (129, 1)),
    ],
)
def test_broadcasting_vectors_and_large_sizes(run, rng, left, right):
    for _ in range(4):
        a, b = operand(rng, *left), operand(rng, *right)
        assert_allclose(run(batched_matmul, a, b), a @ b, atol=2e-4, strict=True)


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("order", "CF")
def test_infinities_and_nan(run, rng, rows, order):
    a, b = operand(rng, rows, 11), operand(rng, 11, 21).copy(order)
    a[1, 10], b[4, 20], b[10, 3] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        assert_allclose(run(batched_matmul, a, b), (a[..., None] * b).sum(1), atol=1e-5)


def test_mistakes_are_named(run, rng):
    with pytest.raises(ValueError, match=r"must match, got float32\[2,3\] and float32\[2,3\]"):
        run(batched_matmul, operand(rng, 2, 3), operand(rng, 2, 3))
    with pytest.raises(ValueError, match=r"shapes \[2\] and \[4\] do not broadcast"):
        run(batched_matmul, operand(rng, 2, 3, 3), operand(rng, 4, 3, 3))
