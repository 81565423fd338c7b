"""Weights kept in 16 bits change no result. Products in bfloat16 round only their operands."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from flowrt_kernels.ops.spatial.convolution import conv
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution.conv import (
    convolve,
    pack_bfloat16_filters,
    pack_filters,
)
from flowrt_kernels.simd.kernels.pointwise.activation import RELU
from flowrt_kernels.simd.kernels.products import bfloat16, gemm, narrow, storage
from flowrt_kernels.simd.kernels.products.storage import narrowest
from tests.kernels.simd.images import images, normal, small_sizes, window_attributes

LARGE = [(197, 770, 100), (100, 3075, 33), (1, 4500, 515), (2, 90, 333), (30, 2048, 256)]


def rounded(x, dtype):
    return x.astype(dtype).astype(FLOAT32)


def weights(rng, dtype, *shape):
    """Those of bfloat16 are too small for float16."""
    return rounded(normal(rng, *shape) * np.float32(1e-9 if dtype == BFLOAT16 else 1), dtype)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_one_weight_that_does_not_fit_keeps_all_in_float32(guards, rng, dtype):
    w = weights(rng, dtype, storage.LEAST_NARROWED + 37)
    w[5:8] = -0.0, np.inf, 2.0**-24
    kept = storage.narrowest(w)
    assert kept.dtype == dtype
    assert kept.astype(FLOAT32).tobytes() == w.tobytes()
    for place, value in [(0, 0.1), (1024, 1 + 2.0**-23), (-1, 1e5 + 1), (-40, np.nan)]:
        spoiled = w.copy()
        spoiled[place] = value
        assert storage.narrowest(spoiled) is spoiled


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_products_are_the_same_to_the_bit(run, rng, monkeypatch, dtype):
    monkeypatch.setattr(storage, "narrowest", partial(narrowest, least=1))
    for m, k, n in [*small_sizes(rng, 3), *LARGE, (narrow.MANY_ROWS, 800, 40)]:
        x, w = normal(rng, m, k), weights(rng, dtype, k, n)
        packed, ending = narrow.pack(w), {"residual": normal(rng, m, n) * 1e-9}
        assert packed.panels.dtype == dtype
        expected = run(gemm.matmul, x, gemm.pack(w), **ending)
        assert_array_equal(run(narrow.matmul, x, packed, **ending), expected)


def test_convolutions_are_the_same_to_the_bit(run, rng, monkeypatch):
    for channels, filters, *size in [*small_sizes(rng, 4), (700, 70, 9, 9)]:
        kernel, attributes = window_attributes(rng, size)
        groups, window = int(rng.integers(1, 3)), Window.from_attributes(attributes, kernel)
        x = images(rng, 2, groups * (channels + 8), *size)
        w = weights(rng, FLOAT16, groups * filters, channels + 8, *kernel)
        results = []
        for least, dtype in [(1, FLOAT16), (2**40, FLOAT32)]:
            monkeypatch.setattr(storage, "narrowest", partial(narrowest, least=least))
            packed = pack_filters(w, window, groups)
            assert packed.weights.panels.dtype == dtype
            results.append(run(convolve, x, packed))
        assert_array_equal(*results)


def test_products_in_bfloat16(run, rng):
    for m, k, n in [*small_sizes(rng, 3), *LARGE, (0, 5, 3)]:
        x, w, bias = normal(rng, 1, m, k + 3)[..., :k], normal(rng, k, n), normal(rng, n)
        packed = gemm.pack(bfloat16.pair_weights(w, 0))
        y = run(bfloat16.matmul, x, packed, depth=k, bias=bias, activation=RELU)
        exact = rounded(x, BFLOAT16).astype(float) @ rounded(w, BFLOAT16) + bias
        assert_allclose(y, np.maximum(exact, 0), atol=1e-5 * k**0.5)


def test_a_depth_that_differs_by_the_padding_is_refused(run, rng):
    packed = gemm.pack(bfloat16.pair_weights(normal(rng, 7, 3), 0))
    with pytest.raises(ValueError, match="inner dimensions must match"):
        run(bfloat16.matmul, normal(rng, 2, 8), packed, depth=7)


@pytest.mark.parametrize("rank", [1, 2])
def test_convolutions_in_bfloat16(run, rng, rank):
    for channels, filters, *size in [*small_sizes(rng, 4), (512, 40, 9, 9), (1001, 33, 5, 5)]:
        kernel, attributes = window_attributes(rng, size[:rank])
        x, w = images(rng, 2, channels, *size[:rank]), normal(rng, filters, channels, *kernel)
        packed = pack_bfloat16_filters(w, Window.from_attributes(attributes, kernel))
        exact = conv(*(rounded(each, BFLOAT16).astype(float) for each in (x, w)), **attributes)
        assert_allclose(run(convolve, x, packed), exact, atol=1e-5 * w[0].size ** 0.5)
