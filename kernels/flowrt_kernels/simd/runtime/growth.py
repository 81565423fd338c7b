"""Outputs whose length is decided in each run, such as a decoder's cache, and their memory."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.view import Shape

# The C allocator keeps smaller blocks mapped.
_LEAST_RECYCLED = 16 * 2**10
# A caller's loop holds the last result as the next input, and perhaps the one before it.
_BLOCKS_KEPT = 3


class Recycler:
    """Makes one output's arrays, in memory of earlier ones that nothing refers to any more.

    Fresh memory takes a page fault for every 4 KiB, which costs more than filling it does.
    """

    def __init__(self) -> None:
        self._lent: deque[tuple[weakref.ref[Array], memoryview]] = deque(maxlen=_BLOCKS_KEPT)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _LEAST_RECYCLED:
            return np.empty(shape, dtype)
        # The spare eighth lets a cache grow for many tokens.
        block = self._idle(size) or memory.aligned(size + size // 8, np.dtype(np.uint8)).data
        # The result and every view of it keep `owner` alive, as their base.
        owner = np.frombuffer(block, dtype, count)
        self._lent.append((weakref.ref(owner), block))
        return owner.reshape(shape)

    def _idle(self, size: int) -> memoryview | None:
        for _ in range(len(self._lent)):
            try:
                owner, block = self._lent.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if owner() is not None:
                self._lent.append((owner, block))
            elif size <= len(block) <= 2 * size:
                return block
        return None


class Extension(NamedTuple):
    """How a run makes an output from its inputs, which are given by number. See `Tape.extended`."""

    source: int
    axis: int
    added: int
    least: int | Array | None
    in_place: bool
    recycler: Recycler

    def allocate(self, inputs: Sequence[Array]) -> Array:
        source, axis, least = inputs[self.source], self.axis, self.least
        shape = source.shape
        length = shape[axis] + self.added
        if least is not None:
            length = max(length, (inputs[least] if isinstance(least, int) else least).item())
        if self.in_place and length == shape[axis]:
            return source
        return self.recycler.empty((*shape[:axis], length, *shape[axis + 1 :]), source.dtype)
