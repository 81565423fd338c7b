import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, ndtr

from flowrt_kernels.simd.kernels.pointwise import activation
from flowrt_kernels.simd.kernels.products.gemm import matmul, pack

ACTIVATIONS = {
    activation.NONE: lambda x: x,
    activation.RELU: lambda x: np.maximum(x, 0),
    activation.clip(-1, 2): lambda x: np.clip(x, -1, 2),
    activation.clip(3, 2): lambda x: np.clip(x, 3, 2),
    activation.leaky_relu(0.1): lambda x: np.where(x < 0, 0.1 * x, x),
    activation.hard_sigmoid(0.2, 0.4): lambda x: np.clip(0.2 * x + 0.4, 0, 1),
    activation.HARD_SWISH: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    activation.GELU: lambda x: x * ndtr(x),
    activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3))),
    activation.SIGMOID: expit,
    activation.TANH: np.tanh,
    activation.SILU: lambda x: x * expit(x),
}


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def test_every_small_size(run, rng):
    for sizes in zip(*(rng.permutation(34 * 6) % 34 for _ in range(3)), strict=True):
        m, k, n = map(int, sizes)
        x, w = normal(rng, m, k + 3)[:, :k], normal(rng, k, n)
        w = np.asfortranarray(w) if rng.integers(2) else w
        bias = normal(rng, n) if rng.integers(2) else None
        residual = normal(rng, m, n + 1)[:, 1:] if rng.integers(2) else None
        expected = x @ w + sum(term for term in (bias, residual) if term is not None)
        y = run(matmul, x, pack(w), bias=bias, residual=residual)
        assert_allclose(y, expected, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        *[(197, 770, 100), (450, 65, 70), (100, 3075, 33), (1, 1000, 515), (2, 90, 333)],
        *[(30, 1024, 256), (20, 3200, 512)],  # Their rows are spaced out.
    ],
)
def test_large_sizes(run, rng, m, k, n):
    x, w, bias, residual = normal(rng, m, k), normal(rng, k, n), normal(rng, n), normal(rng, m, n)
    y = run(matmul, x, pack(w), bias=bias, residual=residual, activation=activation.SILU)
    expected = ACTIVATIONS[activation.SILU](x.astype("f8") @ w + bias + residual)
    assert_allclose(y, expected, atol=2e-5 * k**0.5)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_with_infinities_and_nan(run, rng, kind, rows):
    x, w, residual = normal(rng, rows, 5), normal(rng, 5, 37), normal(rng, rows, 37)
    residual[0, -7:] = np.inf, -np.inf, np.nan, 1e30, -1e30, 200, -200
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[kind](x.astype("f8") @ w + residual)
    y = run(matmul, x, pack(w), residual=residual, activation=kind)
    assert_allclose(y, expected, rtol=1e-5, atol=2e-6)


def test_a_nan_or_infinity_spoils_only_its_row_or_column(run, rng):
    x, w = normal(rng, 8, 9), normal(rng, 9, 21)
    x[2, 3], x[5, 8], w[4, 20] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_allclose(run(matmul, x, pack(w)), x @ w, atol=1e-5)


def test_batches_transposed_inputs_and_broadcast_terms(run, rng):
    x, w = normal(rng, 7, 3, 2).T, normal(rng, 7, 5)
    for bias, residual in [((1, 5), (3, 5)), ((), (2, 1, 1)), ((1,), (5,))]:
        bias, residual = normal(rng, *bias), normal(rng, *residual)
        y = run(matmul, x, pack(w), bias=bias, residual=residual)
        assert_allclose(y, x @ w + bias + residual, atol=1e-5)
    assert_allclose(run(matmul, x[0, 0], pack(w)), x[0, 0] @ w, atol=1e-5, strict=True)


def test_mistakes_are_named(run, rng):
    x, w = normal(rng, 2, 4), pack(normal(rng, 4, 3))
    with pytest.raises(ValueError, match=r"must match, got float32\[4,2\] and float32\[4,3\]"):
        run(matmul, x.T, w)
    with pytest.raises(ValueError, match=r"needs float32, got float64\[2,4\]"):
        run(matmul, x.astype("f8"), w)
    with pytest.raises(ValueError, match=r"float32\[4\] does not broadcast to \[3\]"):
        run(matmul, x, w, bias=x[0])
    with pytest.raises(ValueError, match=r"does not broadcast to \[2, 3\]"):
        run(matmul, x, w, residual=x)
    with pytest.raises(ValueError, match="expected a float32 matrix"):
        pack(x[0])
    with pytest.raises(TypeError, match="pack it there"):
        pickle.dumps(w)
