"""A formula of arithmetic and activations over broadcast tensors, in one pass over memory.

One kernel interprets every formula. It takes each term over a block that stays in the first-level
cache, so choosing the operation costs nothing beside doing it, and no formula needs compiling.
"""

from collections.abc import Sequence

from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Vector,
    load,
    pair,
    select,
    splat,
    store,
)
from flowrt_kernels.simd.kernels.pointwise import formula
from flowrt_kernels.simd.kernels.pointwise.activation import Activation
from flowrt_kernels.simd.kernels.pointwise.blocks import (
    Block,
    Place,
    Size,
    Tensors,
    block_of,
    divide,
    locate,
    row_of,
)
from flowrt_kernels.simd.kernels.pointwise.formula import (
    INSTRUCTION_FLOATS,
    Bytecode,
    operate,
    store_as,
    widen,
)
from flowrt_kernels.simd.kernels.pointwise.functions import load_pair, store_pair
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# 4 KiB, so that a term's operands and result, and a few results still wanted, share a 32 KiB cache.
_BLOCK = 1024


def evaluate(tape: Tape, program: Bytecode, inputs: Sequence[View]) -> View:
    """The result is laid out like the largest input, so channels-last stays channels-last."""
    for x, dtype in zip(inputs, program.input_types, strict=True):
        if x.dtype != dtype:
            raise ValueError(f"expected {dtype}, got {x}")
    result, jobs, tensors = divide(tape, inputs, program.result_type, _BLOCK)
    length = len(program.instructions)
    instructions, scratch = tape.constant(program.instructions), tape.scratch((length - 1) * _BLOCK)
    tape.call(_evaluate, jobs, instructions, length, scratch, tensors, work=result.size * length)
    return result


@kernel
def _evaluate(
    lo: int, hi: int, thread: int, program: Floats, length: int, scratch: Scratch, tensors: Tensors
) -> None:
    """A job is one block."""
    inputs, kept = tensors.number - 1, thread_scratch(scratch, thread)
    width = tensors.width
    for job in range(lo, hi):
        at, size = block_of(tensors, job)
        for index in range(length):
            instruction = program + index * INSTRUCTION_FLOATS
            code = int(instruction[0])
            a = _operand(tensors, int(instruction[1]), at, kept, width)
            b = _operand(tensors, int(instruction[2]), at, kept, width)
            target = Block(Bytes(kept + index * _BLOCK), 4 * width, False)
            if index == length - 1:
                target = locate(tensors, inputs, at)
            if code == formula.WHERE:
                _choose(a, b, _operand(tensors, int(instruction[3]), at, kept, width), target, size)
            else:
                parameters = Activation(int(instruction[4]), instruction[5], instruction[6])
                _apply(code, parameters, a, b, target, size)


@inline
def _operand(tensors: Tensors, number: int, at: Place, kept: Floats, width: int) -> Block:
    inputs = tensors.number - 1
    if number < inputs:
        return locate(tensors, number, at)
    return Block(Bytes(kept + (number - inputs) * _BLOCK), 4 * width, False)


@inline
def _row(block: Block, row: int) -> Floats:
    return Floats(row_of(block, row))


@inline
def _read(block: Block, row: int, column: int, count: int) -> Vector:
    return splat(_row(block, row)[0]) if block.repeats else load(_row(block, row) + column, count)


@inline
def _read_pair(block: Block, row: int, column: int, count: int) -> Vector:
    if block.repeats:
        return pair(splat(_row(block, row)[0]), splat(_row(block, row)[0]))
    return load_pair(_row(block, row) + column, count)


@inline
def _apply(
    code: int, parameters: Activation, a: Block, b: Block, target: Block, size: Size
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
    code: int, parameters: Activation, a: Block, b: Block, target: Block, size: Size
) -> None:
    for row in range(size[0]):
        for column in range(0, size[1], 2 * LANES):
            count = size[1] - column
            x, y = _read_pair(a, row, column, count), _read_pair(b, row, column, count)
            store_pair(_row(target, row) + column, operate(code, parameters, x, y), count)


@inline
def _choose(truth: Block, a: Block, b: Block, target: Block, size: Size) -> None:
    for row in range(size[0]):
        for column in range(0, size[1], LANES):
            count = size[1] - column
            x, y = _read(a, row, column, count), _read(b, row, column, count)
            chosen = select(_read(truth, row, column, count) > 0.0, x, y)
            store(_row(target, row) + column, chosen, count)
