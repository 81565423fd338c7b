import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrt_kernels.simd.kernels.movement.copy import as_rows, contiguous, copy, reshape


def scrambled(rng, shape, dtype):
    """An array of this shape whose axes lie in any order, some with gaps or reversed."""
    order = rng.permutation(len(shape))
    steps = [int(rng.choice([1, 1, 1, 2, -1])) for _ in shape]
    whole = rng.integers(0, 100, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return whole.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


@pytest.mark.parametrize("dtype", ["f4", "i8", "f2", "?", "c16"])
def test_any_layout_becomes_any_order(run, rng, dtype):
    for _ in range(60):
        shape = rng.integers(1, 34, rng.integers(1, 4))
        x, order = scrambled(rng, shape, dtype), rng.permutation(len(shape)).tolist()
        y = run(contiguous, x, order)
        assert_array_equal(y, x, strict=True)
        assert y.transpose(order).flags.c_contiguous


@pytest.mark.parametrize("shape", [(3, 70, 131), (2, 5000, 3), (2, 3, 5000), (2, 0, 4), (1, 1, 1)])
def test_large_and_empty_transposes_keep_every_bit(run, rng, shape):
    x = rng.integers(-(2**31), 2**31, shape, dtype=np.int32)
    for axes in [(0, 2, 1), (1, 0, 2), (2, 1, 0)]:
        assert_array_equal(run(contiguous, x.transpose(axes)), x.transpose(axes))


def test_copy_broadcasts_into_part_of_a_target(run):
    def fill(tape, left, right):
        target = tape.empty((3, 7), left.dtype)
        for source, part in zip((left, right), target.split(1, [2, 5]), strict=True):
            copy(tape, source, part)
        return target

    left, right = np.arange(2).astype(ml_dtypes.bfloat16), np.array(7, ml_dtypes.bfloat16)
    assert run(fill, left, right).tolist() == [[0, 1, 7, 7, 7, 7, 7]] * 3


def test_reshape_is_free_whenever_numpy_s_is(run, rng):
    def checked(tape, view, shape, free):
        result = reshape(tape, view, shape)
        assert result.buffer is view.buffer or not free
        return result

    for _ in range(200):
        x = scrambled(rng, rng.choice([1, 2, 3, 4, 6], 4), "f4")
        x = x.copy("K") if rng.integers(2) else x
        cut = int(rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
        shape = [(cut, 1, x.size // cut), (x.shape[0] * x.shape[1], *x.shape[2:])][rng.integers(2)]
        expected = x.reshape(shape)
        free = x.flags.owndata and np.shares_memory(x, expected)
        assert_array_equal(run(checked, x, shape, free), expected)


def test_rows_are_contiguous(run, rng):
    for _ in range(40):
        x = scrambled(rng, rng.integers(2, 6, 3), "f4")
        rows = run(as_rows, x)
        assert_array_equal(rows, x.reshape(-1, x.shape[-1]))
        assert rows.strides[1] == 4
