import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.simd.kernels.products.attention import attention
from flowrt_kernels.simd.runtime.tape import Tape
from tests.kernels.simd.kernels.test_batched import operand
from tests.kernels.simd.kernels.test_rows import plain_softmax


def check(run, q, k, v, bias, scale=0.3):
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(2, 3) * np.float32(scale) + (0 if bias is None else bias)
        expected = (plain_softmax(scores) if scores.size else scores) @ v
    y = run(attention, q, k, v, bias, scale)
    assert_allclose(y, expected.astype("f4"), atol=3e-5, strict=True)
    return y


def test_every_small_size_in_any_layout(run, rng):
    for sizes in zip(*(rng.permutation(34 * 5) % 34 for _ in range(4)), strict=True):
        queries, keys, depth, width = map(int, sizes)
        queries = int(rng.choice([queries, queries, 1, 2]))
        q, k = operand(rng, 2, 3, queries, depth), operand(rng, 2, 3, keys, depth)
        shape = [size if rng.integers(2) else 1 for size in (2, 3, queries, keys)]
        bias = operand(rng, *shape[rng.integers(4) :]) if rng.integers(4) else None
        check(run, q, k, operand(rng, 2, 3, keys, width), bias)


@pytest.mark.parametrize(("queries", "keys"), [(197, 197), (61, 1500), (1, 1025), (300, 7)])
def test_long_sequences_from_one_projection(run, rng, queries, keys):
    qkv = rng.standard_normal((3, 1, max(queries, keys), 2, 64), np.float32).swapaxes(2, 3)
    y = check(run, qkv[0, :, :, :queries], *qkv[1:, :, :, :keys], None, 0.125)
    assert y.swapaxes(1, 2).flags.c_contiguous


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo("f4").min])
def test_masks_behave_as_softmax_does_even_on_a_whole_row(run, rng, queries, masked):
    q, k, v = operand(rng, 3, 2, queries, 8), operand(rng, 3, 2, 13, 8), operand(rng, 3, 2, 13, 5)
    bias = np.zeros((3, 1, 1, 13), "f4")
    bias[1, ..., 4:] = bias[2] = masked
    y = check(run, q, k, v, bias)
    assert np.isnan(y[2]).all() == np.isinf(masked)


@pytest.mark.parametrize("queries", [2, 9])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", range(4))
def test_infinities_and_nan(run, rng, queries, value, place):
    shapes = [(queries, 9), (11, 9), (11, 9), (queries, 11)]
    operands = [operand(rng, 1, 2, *shape) for shape in shapes]
    operands[place][0, 1, -1, -1] = value
    check(run, *operands)


@pytest.mark.parametrize("queries", [1, 30, 300])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo("f4").min, -80.0])
def test_a_peak_may_come_late_and_whole_spans_may_be_masked(run, rng, queries, masked):
    q, k, v = (operand(rng, 5, 1, rows, 8) for rows in (queries, 900, 900))
    bias = np.zeros((5, 1, 1, 900), "f4")
    bias[0, ..., :700] = bias[1, ..., 100:] = bias[2, ..., 200:800] = masked
    bias[3] = np.linspace(-20, 20, 900)
    bias[4] = masked if masked < -80 else 0
    check(run, q, k, v, bias)


@pytest.mark.parametrize(("queries", "keys"), [(2, 7), (20, 600)])
def test_the_guard_gives_rows_without_weights_the_values_times_zero(run, rng, queries, keys):
    q, k, v = (operand(rng, 1, 2, rows, 8) for rows in (queries, keys, keys))
    v[0, 1, 3, 5] = np.inf
    bias = np.zeros((queries, keys), "f4")
    bias[0], bias[-1, -1] = -np.inf, np.nan
    with np.errstate(all="ignore"):
        expected = np.nan_to_num(plain_softmax(q @ k.swapaxes(2, 3) + bias)) @ v
    assert_allclose(run(attention, q, k, v, bias, 1.0, True), expected, atol=3e-5)


def test_heads_share_keys_and_the_scale_may_be_negative_or_zero(run, rng):
    q, k, v = operand(rng, 2, 4, 5, 8), operand(rng, 2, 1, 7, 8), operand(rng, 1, 1, 7, 3)
    for scale in (-2.0, 0.0):
        check(run, q, k, v, np.array(1, "f4"), scale)


def test_scratch_grows_with_the_length_not_its_square():
    tape = Tape()
    x = tape.input((1, 1, 20_000, 64))
    assert tape.finish([attention(tape, x, x, x, None, 1.0)]).scratch_bytes < 3 * 4 * x.size


def test_mistakes_are_named(run, rng):
    x = operand(rng, 1, 2, 3, 4)
    with pytest.raises(ValueError, match=r"attention needs .* and float32\[1,2,2,4\]"):
        run(attention, x, x, x[:, :, :2], None, 1.0)
    with pytest.raises(ValueError, match="does not broadcast"):
        run(attention, x, x, x, x, 1.0)
