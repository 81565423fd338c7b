"""A formula of arithmetic and activations over broadcast tensors, in one pass over memory.

One kernel interprets every formula. It takes each term over a block that stays in the first-level
cache, so choosing the operation costs nothing beside doing it, and no formula needs compiling.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flowrt_kernels.dtypes import DType
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Ints,
    Vector,
    load,
    pair,
    select,
    splat,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.pointwise import formula
from flowrt_kernels.simd.kernels.pointwise.activation import Activation
from flowrt_kernels.simd.kernels.pointwise.formula import (
    INSTRUCTION_FLOATS,
    Bytecode,
    operate,
    store_as,
    widen,
)
from flowrt_kernels.simd.kernels.pointwise.functions import load_pair, store_pair
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View, broadcast_shapes, merge_axes

# 4 KiB, so that a term's operands and result, and a few results still wanted, share a 32 KiB cache.
_BLOCK = 1024


def evaluate(tape: Tape, program: Bytecode, inputs: Sequence[View]) -> View:
    """The result is laid out like the largest input, so channels-last stays channels-last."""
    shape = broadcast_shapes(*[x.shape for x in inputs])
    full = [x for x in inputs if x.shape == shape]
    order = next((x.order for x in full if not _repeats(x)), range(len(shape)))
    result = tape.empty(shape, program.result_type, order)
    typed = zip(inputs, program.input_types, strict=True)
    views = [_steps_by_one(tape, x, dtype, shape, order) for x, dtype in typed] + [result]
    sizes = tuple([shape[axis] for axis in order])
    steps = [tuple([x.strides[axis] * x.dtype.itemsize for axis in order]) for x in views]
    loops = merge_axes(sizes, *steps)
    # Innermost first, and always a row and a column.
    loops = loops[::-1] + [(1,) + (0,) * len(views)] * (2 - len(loops))
    columns, rows = loops[0][0], loops[1][0]
    width = max(1, min(columns, _BLOCK))
    height = _BLOCK // width
    jobs = math.prod([loop[0] for loop in loops[2:]]) * -(-rows // height) * -(-columns // width)
    length = len(program.instructions)
    tape.call(
        _evaluate,
        jobs,
        (tape.constant(program.instructions), length, height, width),
        tape.scratch((length - 1) * _BLOCK),
        (tape.table(views), len(views)),
        (tape.table([n for loop in loops for n in loop]), len(loops)),
        work=result.size * length,
    )
    return result


def _repeats(x: View) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.strides, strict=True))


def _steps_by_one(
    tape: Tape, x: View, dtype: DType, shape: tuple[int, ...], order: Sequence[int]
) -> View:
    """`x` broadcast, and copied unless the innermost loop reads it item by item or not at all."""
    if x.dtype != dtype:
        raise ValueError(f"expected {dtype}, got {x}")
    spread = x.broadcast_to(shape)
    inner = next((axis for axis in reversed(order) if shape[axis] != 1), None)
    if inner is None or spread.strides[inner] in (0, 1):
        return spread
    aligned = x.broadcast_to((1,) * (len(shape) - x.ndim) + x.shape)
    return contiguous(tape, aligned, order).broadcast_to(shape)


class _Tensors(NamedTuple):
    """The inputs, then the result. Each loop is its count, then every tensor's stride in bytes."""

    addresses: Ints
    number: int
    loops: Ints
    depth: int


class _Block(NamedTuple):
    start: Bytes
    row_stride: int
    repeats: bool


_Place = tuple[int, int, int]
_Size = tuple[int, int]


@kernel
def _evaluate(
    lo: int,
    hi: int,
    thread: int,
    program: Floats,
    length: int,
    height: int,
    width: int,
    scratch: Scratch,
    tensors: _Tensors,
) -> None:
    """A job is one block."""
    inputs, kept = tensors.number - 1, thread_scratch(scratch, thread)
    columns, rows = tensors.loops[0], tensors.loops[inputs + 2]
    across, down = -(-columns // width), -(-rows // height)
    for job in range(lo, hi):
        at = job % across * width, job // across % down * height, job // across // down
        size = min(height, rows - at[1]), min(width, columns - at[0])
        for index in range(length):
            instruction = program + index * INSTRUCTION_FLOATS
            code = int(instruction[0])
            a = _operand(tensors, int(instruction[1]), at, kept, width)
            b = _operand(tensors, int(instruction[2]), at, kept, width)
            target = _Block(Bytes(kept + index * _BLOCK), 4 * width, False)
            if index == length - 1:
                target = _locate(tensors, inputs, at)
            if code == formula.WHERE:
                _choose(a, b, _operand(tensors, int(instruction[3]), at, kept, width), target, size)
            else:
                parameters = Activation(int(instruction[4]), instruction[5], instruction[6])
                _apply(code, parameters, a, b, target, size)


@inline
def _operand(tensors: _Tensors, number: int, at: _Place, kept: Floats, width: int) -> _Block:
    inputs = tensors.number - 1
    if number < inputs:
        return _locate(tensors, number, at)
    return _Block(Bytes(kept + (number - inputs) * _BLOCK), 4 * width, False)


@inline
def _locate(tensors: _Tensors, number: int, at: _Place) -> _Block:
    addresses, count, loops, depth = tensors
    column, row, rest = at
    column_stride, row_stride = loops[1 + number], loops[count + 2 + number]
    offset = column * column_stride + row * row_stride
    for level in range(2, depth):
        loop = loops + level * (count + 1)
        offset += rest % loop[0] * loop[1 + number]
        rest //= loop[0]
    return _Block(Bytes(addresses[number]) + offset, row_stride, column_stride == 0)


@inline
def _row(block: _Block, row: int) -> Floats:
    return Floats(block.start + row * block.row_stride)


@inline
def _read(block: _Block, row: int, column: int, count: int) -> Vector:
    return splat(_row(block, row)[0]) if block.repeats else load(_row(block, row) + column, count)


@inline
def _read_pair(block: _Block, row: int, column: int, count: int) -> Vector:
    if block.repeats:
        return pair(splat(_row(block, row)[0]), splat(_row(block, row)[0]))
    return load_pair(_row(block, row) + column, count)


@inline
def _apply(
    code: int, parameters: Activation, a: _Block, b: _Block, target: _Block, size: _Size
) -> None:
    # The cheapest operations get loops of their own, with nothing to decide inside.
    if code == formula.ADD:
        _sweep(formula.ADD, parameters, a, b, target, size)
    elif code == formula.MUL:
        _sweep(formula.MUL, parameters, a, b, target, size)
    elif code == formula.SUB:
        _sweep(formula.SUB, parameters, a, b, target, size)
    elif code <= formula.ACTIVATE:
        _sweep(code, parameters, a, b, target, size)
    else:
        step = 0 if a.repeats else 1
        for row in range(size[0]):
            if code == formula.WIDEN:
                widen(parameters.kind, Bytes(_row(a, row)), step, _row(target, row), size[1])
            else:
                store_as(parameters.kind, _row(a, row), step, Bytes(_row(target, row)), size[1])


@inline
def _sweep(
    code: int, parameters: Activation, a: _Block, b: _Block, target: _Block, size: _Size
) -> None:
    for row in range(size[0]):
        for column in range(0, size[1], 2 * LANES):
            count = size[1] - column
            x, y = _read_pair(a, row, column, count), _read_pair(b, row, column, count)
            store_pair(_row(target, row) + column, operate(code, parameters, x, y), count)


@inline
def _choose(truth: _Block, a: _Block, b: _Block, target: _Block, size: _Size) -> None:
    for row in range(size[0]):
        for column in range(0, size[1], LANES):
            count = size[1] - column
            x, y = _read(a, row, column, count), _read(b, row, column, count)
            chosen = select(_read(truth, row, column, count) > 0.0, x, y)
            store(_row(target, row) + column, chosen, count)
