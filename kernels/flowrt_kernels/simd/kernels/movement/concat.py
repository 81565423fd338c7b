"""Concat, on items of any type. Convolutions can write their results straight into it."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from flowrt_kernels.ops.tensor.slicing import joined_shape
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Bytes, Floats, Ints, copy_bytes
from flowrt_kernels.simd.kernels.convolution.windows import empty_images
from flowrt_kernels.simd.kernels.movement.copy import copy, copy_floats
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

# Rows up to this long are joined in one pass, and a job is four times as many bytes.
_SHORT_ROW = 4096


class ChannelConcat(NamedTuple):
    """A Concat of images along their channels, and how many each part is expected to have."""

    name: Hashable
    channels: tuple[int, ...]


class ConcatSlice(NamedTuple):
    """Where a result will lie in a concat: from channel `start` up to `stop`."""

    concat: ChannelConcat
    start: int
    stop: int


def images_in(tape: Tape, shape: Shape, slot: ConcatSlice | None) -> View:
    """Room for channels-last images: their slot, if they fit it and this tape makes the concat."""
    if slot is None or slot.concat.name not in tape.planned or shape[1] != slot.stop - slot.start:
        return empty_images(tape, shape, padded=True)
    whole = (shape[0], sum(slot.concat.channels), *shape[2:])
    if (slot.concat, whole) not in tape.reserved:
        tape.reserved[slot.concat, whole] = empty_images(tape, whole, padded=True)
    return tape.reserved[slot.concat, whole].slice(1, slot.start, slot.stop)


def concatenate(
    tape: Tape, parts: Sequence[View], axis: int, concat: ChannelConcat | None = None
) -> View:
    """The result is laid out like the largest part, so channels-last stays channels-last."""
    shape = joined_shape([part.shape for part in parts], axis)
    first, axis = parts[0], parts[0].axis(axis)
    if 0 in shape:
        return tape.empty(shape, first.dtype)
    parts = [part for part in parts if part.size]
    lengths = [part.shape[axis] for part in parts]
    _interleave.expect()
    result = tape.reserved.get((concat, shape))
    if result and concat and (axis, tuple(lengths)) == (1, concat.channels):
        for part, place in zip(parts, result.split(axis, lengths), strict=True):
            if part.buffer is not place.buffer or part.layout != place.layout:
                copy(tape, part, place)
        return result
    largest = parts[lengths.index(max(lengths))]
    order = None if largest.is_contiguous or 0 in largest.strides else largest.order
    result = tape.empty(shape, first.dtype, order)
    layout = result.order
    rows = math.prod([result.shape[outer] for outer in layout[: layout.index(axis)]])
    if 0 < result.size * result.dtype.itemsize <= rows * _SHORT_ROW:
        matrices = [part.transpose(layout).reshaped((rows, part.size // rows)) for part in parts]
        dense = [x for x in matrices if x and x.strides[1] == 1 and x.dtype == result.dtype]
        if len(dense) == len(parts):
            return _join_short_rows(tape, dense, result)
    for part, place in zip(parts, result.split(axis, lengths), strict=True):
        copy(tape, part, place)
    return result


def _join_short_rows(tape: Tape, parts: Sequence[View], result: View) -> View:
    """All parts in one pass, since a pass for each would fetch the result's lines again."""
    rows, itemsize = parts[0].shape[0], result.dtype.itemsize
    described = [(x, x.shape[1] * itemsize, x.strides[0] * itemsize) for x in parts]
    table = tape.table([word for words in described for word in words])
    pitch = result.size // rows * itemsize
    height = 4 * _SHORT_ROW // pitch
    jobs = -(-rows // height)
    tape.call(_interleave, jobs, table, len(parts), result, rows, pitch, height, work=result.size)
    return result


@kernel
def _interleave(
    lo: int,
    hi: int,
    thread: int,
    parts: Ints,
    count: int,
    result: Bytes,
    rows: int,
    pitch: int,
    height: int,
) -> None:
    """A job is `height` rows. A part is its address, and its rows' length and stride in bytes."""
    for first in range(lo * height, hi * height, height):
        target, down = result + first * pitch, min(height, rows - first)
        for index in range(count):
            width, stride = parts[3 * index + 1], parts[3 * index + 2]
            source = Bytes(parts[3 * index]) + first * stride
            if (width | stride | pitch) % 4 == 0:
                loops = (down, stride // 4, pitch // 4), (width // 4, 1, 1)
                copy_floats(Floats(source), Floats(target), loops[0], loops[1])
            else:
                for row in range(down):
                    copy_bytes(source + row * stride, target + row * pitch, width)
            target += width
