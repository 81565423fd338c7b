"""Checksums of weights, quick enough to take before every call: they run at the memory's speed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from flowrt_kernels.dtypes import Array

# Reading this much takes about twice as long as starting a thread.
_BYTES_PER_THREAD = 4 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)


def checksums(tensors: Sequence[Tensor], threads: int) -> list[int]:
    """For tensors on the CPU. The number of threads does not change the result."""
    spans = np.array([*map(_span, tensors)], np.int64).reshape(-1, 2)
    shares = max(1, min(threads, int(spans[:, 1].sum()) // _BYTES_PER_THREAD))
    with ThreadPoolExecutor(shares) as pool:
        others = [pool.submit(_sum_share, spans, share, shares) for share in range(1, shares)]
        sums = sum((other.result() for other in others), _sum_share(spans, 0, shares))
    return [*sums.tolist()]


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address and the size of the bytes from its first element to its last."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any) -> Any:
    def convert(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), convert


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _mixed(word: np.uint64) -> np.uint64:
    """It is one to one, so changing a single word always changes a sum."""
    word = (word ^ (word >> np.uint64(32))) * _ODD
    return word ^ (word >> np.uint64(29))


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _sum_share(spans: Array, share: int, shares: int) -> Array:
    """A word is mixed with its place, so moving it changes the sum too."""
    sums = np.empty(len(spans), np.uint64)
    for index in range(len(spans)):
        address, size = spans[index, 0], spans[index, 1]
        start, stop = size // 8 * share // shares, size // 8 * (share + 1) // shares
        words = numba.carray(_pointer(address + 8 * start), stop - start, np.uint64)
        total, place = np.uint64(0), np.uint64(start) * _ODD
        for offset in range(len(words)):
            total += _mixed(words[offset] + place)
            place += _ODD
        if share == 0:
            rest, word = numba.carray(_pointer(address), size, np.uint8), np.uint64(0)
            for offset in range(size - size % 8, size):
                word = (word << np.uint64(8)) | np.uint64(rest[offset])
            total += _mixed(word)
        sums[index] = total
    return sums
