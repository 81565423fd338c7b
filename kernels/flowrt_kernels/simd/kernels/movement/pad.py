"""Pad, as strided copies."""

from collections.abc import Sequence

from flowrt_kernels.simd.kernels.movement.copy import copy
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def pad(tape: Tape, x: View, borders: Sequence[tuple[int, int]], mode: str, fill: View) -> View:
    """`borders` are the cells to add before and after each axis, none of them negative."""
    grown = zip(x.shape, borders, strict=True)
    shape = tuple(size + before + after for size, (before, after) in grown)
    result = tape.empty(shape, x.dtype, None if 0 in x.strides else x.order)
    if 0 in shape:
        return result
    if mode != "constant" and not x.size:
        raise ValueError(f"mode {mode!r} cannot pad an empty axis, got {list(x.shape)}")
    # Each of these takes in the borders of one more axis, and the last is the whole.
    parts = [result]
    for axis in reversed(range(x.ndim)):
        parts.insert(0, parts[0].slice(axis, borders[axis][0], borders[axis][0] + x.shape[axis]))
    copy(tape, x, parts[0])
    for axis, (before, after) in enumerate(borders):
        part, size = parts[axis + 1], x.shape[axis]
        _extend(tape, part, axis, before + size, after, size, mode, fill)
        _extend(
            tape, part.slice(axis, None, None, -1), axis, after + size, before, size, mode, fill
        )
    return result


def _extend(
    tape: Tape, x: View, axis: int, start: int, count: int, size: int, mode: str, fill: View
) -> None:
    """Fill `count` cells from `start` on. The `size` cells before them are filled already."""
    if mode == "constant" or mode == "edge" or size == 1:
        source = fill if mode == "constant" else x.slice(axis, start - 1, start)
        copy(tape, source, x.slice(axis, start, start + count))
        return
    at, end, period = start, start + count, size
    if mode == "reflect":
        length, period = min(size - 1, count), 2 * (size - 1)
        mirrored = x.slice(axis, at - 1 - length, at - 1).slice(axis, None, None, -1)
        copy(tape, mirrored, x.slice(axis, at, at + length))
        at += length
    while at < end:  # The rest repeats, and each copy doubles what can be copied next.
        length = min(period, end - at)
        copy(tape, x.slice(axis, at - period, at - period + length), x.slice(axis, at, at + length))
        at, period = at + length, 2 * period
