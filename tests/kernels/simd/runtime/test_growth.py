import numpy as np
import pytest

from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.runtime.growth import Recycler
from flowrt_kernels.simd.runtime.tape import Tape

SHAPE = (64, 256)


def test_memory_is_reused_once_its_array_is_dropped():
    recycler = Recycler()
    address = recycler.empty(SHAPE, FLOAT32).ctypes.data
    in_between = np.empty(SHAPE, FLOAT32)
    assert recycler.empty((65, 256), FLOAT32).ctypes.data == address != in_between.ctypes.data


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[3:, ::2].T, memoryview, lambda x: x.base, np.from_dlpack]
)
def test_memory_is_not_reused_while_anything_can_read_it(keep):
    recycler = Recycler()
    first = recycler.empty(SHAPE, FLOAT32)
    first[:] = 1
    kept = keep(first)
    del first
    for _ in range(5):
        recycler.empty(SHAPE, FLOAT32)[:] = 2
    assert (np.asarray(kept) == 1).all()


def test_a_run_sizes_an_extended_output_from_its_inputs():
    tape = Tape()
    past, least = tape.input((2, 3, 4), growing=1), tape.input((), np.dtype(np.int32))
    recording = tape.finish([tape.extended(past, 1, 1, least, False, Recycler())])
    for held, bound, length in ((3, 0, 4), (0, 7, 7), (20, 7, 21)):
        [result] = recording.run([np.zeros((2, held, 4), FLOAT32), np.array(bound, np.int32)])
        assert result.shape == (2, length, 4)
    with pytest.raises(ValueError, match="input 0 must be"):
        recording.run([np.zeros((2, 3, 5), FLOAT32), np.array(0, np.int32)])
