"""TensorScatter: writing each sample's new tokens into a buffer of fixed size."""

import math

from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Bytes, Ints, copy_bytes
from flowrt_kernels.simd.kernels.movement.copy import contiguous, copy
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def tensor_scatter(
    tape: Tape,
    cache: View,
    update: View,
    starts: View | None,
    axis: int,
    circular: bool,
    in_place: bool,
) -> View:
    axis = cache.axis(axis)
    if axis == 0:
        raise ValueError("the sequence axis cannot be the batch axis, 0")
    outer, capacity, inner = cache.shape[:axis], cache.shape[axis], cache.shape[axis + 1 :]
    length = min(update.shape[axis], capacity) if update.ndim == cache.ndim else capacity
    if update.shape != (*outer, length, *inner) or update.dtype != cache.dtype:
        raise ValueError(f"the updates to {cache} must fit it along axis {axis}, got {update}")
    if starts is not None and (starts.ndim > 1 or starts.size != outer[0]):
        raise ValueError(f"write_indices must have {outer[0]} entries, got {starts}")
    result = cache
    if not (in_place and cache.is_contiguous):
        result = tape.empty(cache.shape, cache.dtype)
        copy(tape, cache, result)
    tape.call(
        _scatter,
        math.prod(outer),
        (result, contiguous(tape, update), starts and contiguous(tape, starts), outer[0]),
        (math.prod(outer[1:]), capacity, length, math.prod(inner) * cache.dtype.itemsize, circular),
        work=update.size,
        problem=f"{length} steps written at write_indices do not fit a cache of {capacity}",
    )
    return result


@kernel
def _scatter(
    lo: int,
    hi: int,
    thread: int,
    cache: Bytes,
    update: Bytes,
    starts: Ints,
    batch: int,
    heads: int,
    capacity: int,
    length: int,
    size: int,
    circular: bool,
) -> bool:
    """Every start is checked before anything is written, so a failed run leaves state as it was."""
    for sample in range(batch if starts and not circular else 0):
        if not 0 <= starts[sample] <= capacity - length:
            return True
    for job in range(lo, hi if length else lo):
        start = starts[job // heads] % capacity if starts else 0
        source, target = update + job * length * size, cache + job * capacity * size
        before_end = min(length, capacity - start)
        copy_bytes(source, target + start * size, before_end * size)
        copy_bytes(source + before_end * size, target, (length - before_end) * size)
    return False
