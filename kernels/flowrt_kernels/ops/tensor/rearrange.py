"""Operators that move or zero elements in a fixed pattern."""

from collections.abc import Iterator, Sequence

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import integers, require_choice, scalar, zero
from flowrt_kernels.ops.common.row_rules import aligned, leading
from flowrt_kernels.ops.common.shape_rules import like_input, unknown_shape
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec, describe


def _require_blocks(shape: Sequence[Dim], blocksize: int, mode: str, divisors: list[int]) -> None:
    require_choice("mode", mode, ("DCR", "CRD"))
    if len(shape) != 4 or blocksize < 1:
        raise ValueError(
            f"it needs rank 4 and a positive blocksize, got {list(shape)} and {blocksize}"
        )
    for axis, (size, divisor) in enumerate(zip(shape, divisors, strict=True)):
        if isinstance(size, int) and size % divisor:
            raise ValueError(f"axis {axis} must be a multiple of {divisor}, got {size}")


def _image_shape(call: Call) -> Shape:
    return call[0].shape if call[0].shape is not None else unknown_shape(4) or ()


def _infer_depth_to_space(call: Call) -> Spec:
    shape, block = _image_shape(call), call.attributes["blocksize"]
    _require_blocks(shape, block, call.attributes["mode"], [1, block**2, 1, 1])
    batch, channels, height, width = shape
    return Spec(call[0].dtype, (batch, channels // block**2, height * block, width * block))


@op("DepthToSpace", infer=_infer_depth_to_space, rows=leading(0), kind="move")
def depth_to_space(x: Array, /, *, blocksize: int, mode: str = "DCR") -> Array:
    _require_blocks(x.shape, blocksize, mode, [1, blocksize**2, 1, 1])
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width)
        blocks = blocks.transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width)
        blocks = blocks.transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def _infer_space_to_depth(call: Call) -> Spec:
    shape, block = _image_shape(call), call.attributes["blocksize"]
    _require_blocks(shape, block, call.attributes["mode"], [1, 1, block, block])
    batch, channels, height, width = shape
    return Spec(call[0].dtype, (batch, channels * block**2, height // block, width // block))


@op("SpaceToDepth", infer=_infer_space_to_depth, rows=leading(0), kind="move")
def space_to_depth(x: Array, /, *, blocksize: int, mode: str = "DCR") -> Array:
    _require_blocks(x.shape, blocksize, mode, [1, 1, blocksize, blocksize])
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)


def _reversal_rows(call: Call) -> Iterator[BatchAxis]:
    axis = call.attributes["batch_axis"]
    yield BatchAxis({0: axis, 1: 0}, axis)


@op("ReverseSequence", since=10, infer=like_input, rows=_reversal_rows, kind="move")
def reverse_sequence(
    x: Array, sequence_lens: Array, /, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError(
            "batch_axis and time_axis must be the input's first two axes, "
            f"got {batch_axis} and {time_axis} for {describe(x)}"
        )
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    require_lengths(sequence_lens, batch, steps)
    rows, times = np.arange(batch)[:, None], np.arange(steps)
    lengths = sequence_lens.reshape(batch, 1)
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return x[rows, sources] if batch_axis == 0 else x[sources.T, rows.T]


def require_lengths(sequence_lens: Array, batch: int, steps: int) -> None:
    lengths = integers(sequence_lens, "sequence_lens")
    if len(lengths) != batch or not all(0 <= length <= steps for length in lengths):
        raise ValueError(
            f"sequence_lens must be {batch} lengths from 0 to {steps}, got {sequence_lens}"
        )


@op("Trilu", since=14, infer=like_input, rows=aligned(0, core=2), kind="move")
def trilu(x: Array, k: Array | None = None, /, *, upper: int = 1) -> Array:
    if x.ndim < 2:
        raise ValueError(f"the input must have rank 2 or more, got {describe(x)}")
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else max(-rows, min(scalar(k, "k"), columns))
    if upper:
        return np.where(np.tri(rows, columns, diagonal - 1, bool), zero(x.dtype), x)
    return np.where(np.tri(rows, columns, diagonal, bool), x, zero(x.dtype))
