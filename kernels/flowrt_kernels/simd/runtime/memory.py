"""Aligned arrays, and the arenas in which runs keep their intermediate values."""

import bisect
from collections.abc import Iterable

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType

ALIGNMENT = 64
"""A cache line, which is also the widest vector."""

_BYTE = np.dtype(np.uint8)

# Idle arenas by the bit length of their size, shared by all recordings. A run takes none of over
# eight times its need, so that small runs leave a large arena for the next large run.
_idle_arenas: list[list[Array]] = [[] for _ in range(72)]
_SIZE_CLASSES_LENT = 3
_LEAST_ARENA = 2**20


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned(count: int, dtype: DType = FLOAT32) -> Array:
    """An uninitialized flat array that starts on a cache line."""
    size = count * dtype.itemsize
    room = np.empty(size + ALIGNMENT, _BYTE)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype)


def borrow_arena(size: int) -> Array:
    size = max(size, _LEAST_ARENA)
    own = size.bit_length()
    for idle in _idle_arenas[own : own + _SIZE_CLASSES_LENT]:
        if (arena := _pop(idle)) is not None and len(arena) >= size:
            return arena
    # The new arena can do the work of one that is a little smaller. Never hold both together.
    arena = None
    for idle in _idle_arenas[own - _SIZE_CLASSES_LENT + 1 : own]:
        if _pop(idle) is not None:
            break
    return aligned(size + size // 8, _BYTE)


def _pop(idle: list[Array]) -> Array | None:
    try:
        return idle.pop() if idle else None
    except IndexError:  # Another thread was quicker.
        return None


def return_arena(arena: Array) -> None:
    _idle_arenas[len(arena).bit_length()].append(arena)


def release_arenas() -> None:
    """Give back the working memory of finished runs. The next run allocates it again."""
    for idle in _idle_arenas:
        idle.clear()


def place(lifetimes: Iterable[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Offsets for blocks of (first use, last use, bytes), in order of first use, and the total.

    Each takes the lowest gap that fits, so a run keeps returning to memory that is in cache.
    """
    offsets = []
    extent = 0
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    for first, last, size in lifetimes:
        live = [block for block in live if block[2] >= first]
        offset = 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        end = offset + round_up(size, ALIGNMENT)
        bisect.insort(live, (offset, end, last))
        offsets.append(offset)
        extent = max(extent, end)
    return offsets, extent
