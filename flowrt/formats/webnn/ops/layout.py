"""Operations that move elements without computing."""

import math
from collections.abc import Sequence
from typing import Literal

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Axis, Number, Offset
from flowrt.formats.webnn.datatypes import ALL, FLOATS, NUMBERS, saturated
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import (
    checked_axes,
    checked_axis,
    require_broadcasts_to,
    require_length,
    require_positive,
    require_shape,
)
from flowrt_kernels.dtypes import INT64
from flowrt_kernels.ops.common.elementwise import differ
from flowrt_kernels.sizes import Dim, is_unknown

_BEFORE_START = -(2**62)
_MAX_PARTS = 8192
_PAD_MODES = {"constant": "constant", "edge": "edge", "reflection": "reflect"}


@operation(ALL)
def shape(input: Term) -> Term:
    return input.assembly.sizes(input.shape)


@operation(NUMBERS)
def reshape(x: Term, new_shape: Sequence[Dim]) -> Term:
    have, wanted = math.prod(x.shape), math.prod(new_shape)
    if differ(have, wanted):
        raise ValueError(
            f"{x} has {have} elements, but the new shape {list(new_shape)} holds {wanted}"
        )
    if sum(map(is_unknown, new_shape)) == 1:
        return x.reshaped(-1 if is_unknown(dim) else dim for dim in new_shape)
    return x.reshaped(new_shape)


@operation(NUMBERS)
def expand(input: Term, new_shape: Sequence[Dim]) -> Term:
    require_broadcasts_to("input", input, tuple(new_shape))
    return input.with_sizes("Expand", new_shape)


@operation(NUMBERS)
def transpose(input: Term, permutation: Sequence[Axis] | None = None) -> Term:
    require_length(input.rank, permutation=permutation)
    order = range(input.rank)[::-1] if permutation is None else permutation
    return input.transposed(checked_axes(order, input.rank))


@operation(NUMBERS)
def squeeze(input: Term, axes: Sequence[Axis] | None = None) -> Term:
    ones = [axis for axis, size in enumerate(input.shape) if size == 1]
    dropped = checked_axes(axes or ones, input.rank)
    if any(differ(input.shape[axis], 1) for axis in dropped):
        raise ValueError(f"the axes {dropped} must have size 1, got {input}")
    return input.with_sizes("Squeeze", dropped) if dropped else input


@operation(NUMBERS)
def unsqueeze(input: Term, axes: Sequence[Axis] = ()) -> Term:
    added = checked_axes(axes, input.rank + len(axes))
    return input.with_sizes("Unsqueeze", added) if added else input


@operation(NUMBERS)
def concat(inputs: Sequence[Term], axis: Axis) -> Term:
    if not inputs:
        raise ValueError("inputs must hold at least one operand")
    first = inputs[0]
    along = checked_axis(axis, first.rank)
    for index, other in enumerate(inputs):
        own = other.shape[along : along + 1] or (1,)
        wanted = first.shape[:along] + own + first.shape[along + 1 :]
        require_shape(wanted, **{f"inputs[{index}]": other})
    return first.apply("Concat", *inputs[1:], axis=along)


@operation(NUMBERS)
def split(input: Term, splits: int | Sequence[int], axis: Axis = 0) -> list[Term]:
    along = checked_axis(axis, input.rank)
    size = input.shape[along]
    count = splits if isinstance(splits, int) else len(splits)
    if not 1 <= count <= _MAX_PARTS:
        raise ValueError(f"splits must make from 1 to {_MAX_PARTS:,} parts, got {count:,}")
    parts: Sequence[Dim] = [size // count] * count if isinstance(splits, int) else splits
    if differ(sum(parts), size):
        rule = "divide" if isinstance(splits, int) else "sum to"
        raise ValueError(f"splits must {rule} the size {size} of axis {along}, got {splits}")
    require_positive(splits=parts)
    assembly = input.assembly
    return assembly.node("Split", [input, assembly.sizes(parts)], {"axis": along}, count)


@operation(NUMBERS)
def slice(
    input: Term, starts: Sequence[int], sizes: Sequence[Dim], strides: Sequence[int] | None = None
) -> Term:
    require_length(input.rank, starts=starts, sizes=sizes, strides=strides)
    require_positive(sizes=sizes, strides=strides)
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    for axis, (end, size) in enumerate(zip(ends, input.shape, strict=True)):
        if isinstance(end, int) and isinstance(size, int) and end > size:
            raise ValueError(f"the slice ends at {end}, out of bounds for axis {axis} of {input}")
    if not input.rank:
        return input
    return input.with_sizes("Slice", starts, ends, range(input.rank), strides or [1] * input.rank)


@operation(NUMBERS)
def reverse(input: Term, axes: Sequence[Axis] | None = None) -> Term:
    flipped = checked_axes(range(input.rank) if axes is None else axes, input.rank)
    return _flipped(input, flipped) if flipped else input


def _flipped(x: Term, axes: Sequence[int]) -> Term:
    count = len(axes)
    return x.with_sizes("Slice", [-1] * count, [_BEFORE_START] * count, axes, [-1] * count)


@operation(NUMBERS)
def tile(input: Term, repetitions: Sequence[int]) -> Term:
    require_length(input.rank, repetitions=repetitions)
    require_positive(repetitions=repetitions)
    return input.with_sizes("Tile", repetitions) if input.rank else input


@operation(NUMBERS)
def pad(
    input: Term,
    padding: Sequence[int],
    mode: Literal["constant", "edge", "reflection", "symmetric"] = "constant",
    value: Number = 0,
) -> Term:
    require_length(2 * input.rank, padding=padding)
    if not any(padding):
        return input
    if mode in ("reflection", "symmetric"):
        for index, amount in enumerate(padding):
            most = input.shape[index % input.rank] - int(mode == "reflection")
            if isinstance(most, int) and amount > most:
                raise ValueError(f"{mode} can pad axis {index % input.rank} of {input} by {most}")
    if mode == "symmetric":
        return _mirrored(input, padding)
    fill = saturated(value, input.dtype) if mode == "constant" else None
    return input.apply("Pad", input.assembly.sizes(padding), fill, mode=_PAD_MODES[mode])


def _mirrored(x: Term, padding: Sequence[int]) -> Term:
    """Reflection that repeats the edge, which ONNX lacks."""
    for axis, (before, after) in enumerate(zip(padding, padding[x.rank :], strict=False)):
        if before or after:
            size, mirror = x.shape[axis], _flipped(x, [axis])
            thrice = mirror.apply("Concat", x, mirror, axis=axis)
            x = thrice.with_sizes("Slice", [size - before], [2 * size + after], [axis])
    return x


@operation(NUMBERS)
def triangular(input: Term, upper: bool = True, diagonal: Offset = 0) -> Term:
    if input.rank < 2:
        raise ValueError(f"input must have rank 2 or more, got {input}")
    x = input if input.dtype in FLOATS else input.cast(INT64)
    y = x.apply("Trilu", x.assembly.literal(diagonal, INT64), upper=int(upper))
    return y.cast(input.dtype)
