"""Divide broadcast tensors into blocks of rows, for kernels that work item by item."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flowrt_kernels.dtypes import DType
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import Bytes, Ints
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.runtime.tape import Argument, Tape
from flowrt_kernels.simd.runtime.view import View, broadcast_shapes, merge_axes


class Tensors(NamedTuple):
    """The inputs, then the result. Each loop is its count, then every tensor's stride in bytes."""

    addresses: Ints
    number: int
    loops: Ints
    depth: int
    height: int
    width: int


class Block(NamedTuple):
    """Part of one tensor. A row's items lie side by side, or else it `repeats` one item."""

    start: Bytes
    row_stride: int
    repeats: bool


Place = tuple[int, int, int]
"""A block's column, its row, and its turn of the outer loops."""

Size = tuple[int, int]
"""A block's rows and columns."""


def divide(
    tape: Tape, inputs: Sequence[View], dtype: DType, items: int
) -> tuple[View, int, Argument]:
    """A new result, its number of blocks of up to `items`, and the `Tensors` for the next call.

    The result is laid out like the largest input, so channels-last stays channels-last.
    It may take that input's memory, so the call must read each item before it writes that item.
    """
    shape = broadcast_shapes(*[x.shape for x in inputs])
    full = [x for x in inputs if x.shape == shape]
    order = next((x.order for x in full if not _repeats(x)), range(len(shape)))
    result = tape.empty(shape, dtype, order)
    views = [_steps_by_one(tape, x, shape, order) for x in inputs] + [result]
    # Where an input lay, the lines are in this core's cache already, and not in another's.
    if twin := next((x for x in views[:-1] if x.layout == result.layout), None):
        tape.may_overwrite(result, twin, *[x for x in views[:-1] if x is not twin])
    sizes = tuple([shape[axis] for axis in order])
    steps = [tuple([x.strides[axis] * x.dtype.itemsize for axis in order]) for x in views]
    loops = merge_axes(sizes, *steps)
    # Innermost first, and always a row and a column.
    loops = loops[::-1] + [(1,) + (0,) * len(views)] * (2 - len(loops))
    columns, rows = loops[0][0], loops[1][0]
    width = max(1, min(columns, items))
    height = items // width
    jobs = math.prod([loop[0] for loop in loops[2:]]) * -(-rows // height) * -(-columns // width)
    tables = tape.table(views), len(views), tape.table([n for loop in loops for n in loop])
    return result, jobs, (tables, len(loops), height, width)


def _repeats(x: View) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.strides, strict=True))


def _steps_by_one(tape: Tape, x: View, shape: tuple[int, ...], order: Sequence[int]) -> View:
    """`x` broadcast, and copied unless the innermost loop reads it item by item or not at all."""
    spread = x.broadcast_to(shape)
    inner = next((axis for axis in reversed(order) if shape[axis] != 1), None)
    if inner is None or spread.strides[inner] in (0, 1):
        return spread
    aligned = x.broadcast_to((1,) * (len(shape) - x.ndim) + x.shape)
    return contiguous(tape, aligned, order).broadcast_to(shape)


@inline
def block_of(tensors: Tensors, job: int) -> tuple[Place, Size]:
    height, width = tensors.height, tensors.width
    columns, rows = tensors.loops[0], tensors.loops[tensors.number + 1]
    across, down = -(-columns // width), -(-rows // height)
    at = job % across * width, job // across % down * height, job // across // down
    return at, (min(height, rows - at[1]), min(width, columns - at[0]))


@inline
def locate(tensors: Tensors, number: int, at: Place) -> Block:
    addresses, count, loops, depth, _, _ = tensors
    column, row, rest = at
    column_stride, row_stride = loops[1 + number], loops[count + 2 + number]
    offset = column * column_stride + row * row_stride
    for level in range(2, depth):
        loop = loops + level * (count + 1)
        offset += rest % loop[0] * loop[1 + number]
        rest //= loop[0]
    return Block(Bytes(addresses[number]) + offset, row_stride, column_stride == 0)


@inline
def row_of(block: Block, row: int) -> Bytes:
    return block.start + row * block.row_stride
