import numpy as np
import pytest

from flowrt_kernels.simd.kernels.movement.concat import concatenate
from flowrt_kernels.simd.kernels.movement.gather import gather, gather_elements, select
from flowrt_kernels.simd.runtime.recording import KernelError


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_takes_what_numpy_takes(run, rng, dtype, axis):
    for size in (*range(1, 34), 700):
        x = rng.integers(0, 250, (3, size, 5)).astype(dtype).transpose(rng.permutation(3))
        indices = rng.integers(-x.shape[axis], x.shape[axis], (2, size % 34))
        np.testing.assert_array_equal(
            run(gather, x, indices, axis), x.take(indices, axis), strict=True
        )


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_elements_from_any_layout(run, rng, dtype, axis):
    for size in range(34):
        x = rng.integers(0, 250, (3, 9, 5)).astype(dtype).transpose(rng.permutation(3))[::-1]
        shape = rng.integers(1, np.add(x.shape, 1))
        shape[axis] = size
        stored = [length if rng.integers(4) else 1 for length in shape]
        indices = np.broadcast_to(rng.integers(-x.shape[axis], x.shape[axis], stored), shape)
        part = [slice(length) for length in shape]
        part[axis] = slice(None)
        expected = np.take_along_axis(x[tuple(part)], indices, axis)
        np.testing.assert_array_equal(run(gather_elements, x, indices, axis), expected, strict=True)


def test_indices_that_overhang_another_axis_are_refused(run):
    with pytest.raises(ValueError, match="no larger except on axis 0"):
        run(gather_elements, np.zeros((4, 3), np.float32), np.zeros((1, 4), np.int64), 0)


@pytest.mark.parametrize("launcher", [gather, gather_elements])
@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
def test_an_index_out_of_range_is_reported(run, launcher, index):
    with pytest.raises(KernelError, match=r"must lie in \[-4, 3\]"):
        run(launcher, np.zeros((4, 3), np.float32), np.array([[0, index]]), 0)


def test_select_is_a_view_without_the_axis(run, rng):
    x = rng.standard_normal((3, 4, 5), np.float32)
    np.testing.assert_array_equal(run(lambda tape, x: select(x, 1, -2), x), x[:, -2], strict=True)
    with pytest.raises(IndexError, match="out of range"):
        run(lambda tape, x: select(x, 1, 4), x)


@pytest.mark.parametrize("axis", range(-1, 3))
def test_concatenate_joins_parts_of_any_layout(run, rng, axis):
    for size in range(34):
        parts = []
        for length in (size, 0, 3):
            shape, order = [2, 9, 17], rng.permutation(3)
            shape[axis] = length
            stored = rng.standard_normal([shape[a] for a in order], np.float32)
            parts.append(stored.transpose(np.argsort(order)))
        np.testing.assert_array_equal(
            run(concatenate, parts, axis), np.concatenate(parts, axis), strict=True
        )


@pytest.mark.parametrize("dtype", ["f4", "u1", "i2", "i8"])
def test_concatenate_joins_short_rows_in_one_pass(run, rng, dtype):
    for size in range(34):
        parts = [rng.integers(99, size=(2, 150, n)).astype(dtype) for n in (size, 0, 1, 16)]
        parts[-1] = parts[-1][..., 3:]
        for shown in (parts, [part.transpose(0, 2, 1) for part in parts]):
            axis = 2 if shown is parts else 1
            expected = np.concatenate(shown, axis)
            np.testing.assert_array_equal(run(concatenate, shown, axis), expected, strict=True)


def test_parts_that_do_not_line_up_are_refused(run):
    with pytest.raises(ValueError, match="same sizes except on axis 0"):
        run(concatenate, [np.zeros((2, 3), np.float32), np.zeros((2, 1), np.float32)], 0)
