"""Operators that cut tensors along axes, or join them."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import (
    distinct_axes,
    fixed,
    given_dims,
    integers,
    listed_dims,
    propagate,
    replaced,
    require_sizes,
)
from flowrt_kernels.ops.common.row_rules import axes_except, outside_axis, rank_of
from flowrt_kernels.ops.common.shape_rules import normalize_axis, unknown_shape
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec, describe

# Exporters write "to the end" as the largest int32 or int64, give or take one.
_FAR = 2**31 - 2
_WHOLE = slice(None)


def _infer_slice(call: Call) -> Spec:
    x, starts, ends = call[0], given_dims(call, 1, "starts"), given_dims(call, 2, "ends")
    if x.shape is None or starts is None or ends is None:
        return Spec(x.dtype, unknown_shape(x.rank))
    axes = fixed(given_dims(call, 3, "axes", default=tuple(range(len(starts)))))
    steps = given_dims(call, 4, "steps", default=(1,) * len(starts))
    if axes is None or steps is None:
        return Spec(x.dtype, unknown_shape(x.rank))
    _require_ranges(starts, ends, axes, steps)
    dims = list(x.shape)
    for axis, *bounds in zip(distinct_axes(axes, len(dims)), starts, ends, steps, strict=True):
        dims[axis] = _slice_length(dims[axis], *bounds)
    result = Spec(x.dtype, tuple(dims))
    first, last, strides = fixed(starts), fixed(ends), fixed(steps)
    if first is None or last is None or strides is None:
        return result
    return propagate(result, lambda content: _sliced(content, first, last, axes, strides), x)


def _slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(step, Size):
        return sizes.unknown()
    if step > 0:
        low, high = _clamp(start, size, 0), _clamp(end, size, 0)
    else:
        # Positions are shifted up by one, so that "before the first element" is 0.
        low = _clamp(end, size, 1)
        high = sizes.maximum(_clamp(start, size, 1), sizes.minimum(size, 1))
    span = high if low == 0 else sizes.maximum(high - low, 0)
    return (span + abs(step) - 1) // abs(step)


def _clamp(index: Dim, size: Dim, shift: int) -> Dim:
    """An index counted from the front, plus `shift`, and held within [0, size]."""
    if index == size or (isinstance(size, Size) and sizes.least(index) >= _FAR):
        return size
    if index + shift == 0 and shift:
        return size
    if index + shift == 0 or (isinstance(size, Size) and sizes.least(-index) >= _FAR):
        return 0
    if sizes.least(index) >= 0:
        return sizes.minimum(index + shift, size)
    if sizes.least(-index) > 0:
        return sizes.maximum(index + shift + size, 0)
    is_negative = sizes.minimum(sizes.maximum(-index, 0), 1)
    return sizes.maximum(sizes.minimum(index + shift + size * is_negative, size), 0)


def _slice_rows(call: Call) -> Iterator[BatchAxis]:
    """Going forwards, a slice as long as its axis is the whole axis."""
    count = len(given_dims(call, 1, "starts") or ())
    axes = fixed(given_dims(call, 3, "axes", default=tuple(range(count))))
    steps = given_dims(call, 4, "steps", default=(1,) * count)
    if axes and steps:
        yield from axes_except(call, axes)
        for place, axis in enumerate(distinct_axes(axes, rank_of(call))):
            if steps[place] == 1:
                yield BatchAxis({0: axis}, axis, stated=[(2, place)])


@op("Slice", infer=_infer_slice, rows=_slice_rows, kind="view")
def slice_1(
    x: Array, /, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return _sliced(x, starts, ends, range(len(starts)) if axes is None else axes, [1] * len(starts))


@op("Slice", since=10, infer=_infer_slice, rows=_slice_rows, kind="view")
def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None, /
) -> Array:
    return _sliced(
        x,
        integers(starts, "starts"),
        integers(ends, "ends"),
        range(starts.size) if axes is None else integers(axes, "axes"),
        [1] * starts.size if steps is None else integers(steps, "steps"),
    )


def _sliced(
    x: Array, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int], steps: Sequence[int]
) -> Array:
    _require_ranges(starts, ends, axes, steps)
    index = [_WHOLE] * x.ndim
    for axis, start, end, step in zip(
        distinct_axes(axes, x.ndim), starts, ends, steps, strict=True
    ):
        # Going backwards from before the front, ONNX starts at element 0; Python takes nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)] if index else x


def _require_ranges(
    starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[Dim]
) -> None:
    if not len(starts) == len(ends) == len(axes) == len(steps):
        lengths = [len(starts), len(ends), len(axes), len(steps)]
        raise ValueError(f"starts, ends, axes and steps must be equally long, got {lengths}")
    if 0 in steps:
        raise ValueError(f"a step cannot be 0, got {list(steps)}")


def _infer_split(call: Call) -> list[Spec]:
    x, count = call[0], call.output_count
    if x.shape is None:
        return [Spec(x.dtype)] * count
    axis = normalize_axis(call.attributes["axis"], len(x.shape))
    lengths = given_dims(call, 1, "split", default=())
    if lengths is None:
        lengths = tuple(sizes.unknown() for _ in range(count))
    parts = _part_lengths(x.shape[axis], lengths, call.attributes.get("num_outputs"), count)
    results = [Spec(x.dtype, replaced(x.shape, axis, length)) for length in parts]
    known = fixed(tuple(parts))
    if x.content is None or known is None:
        return results
    pieces = cut(x.content, axis, known)
    return [
        propagate(result, np.asarray, Spec(x.dtype, piece.shape, piece))
        for result, piece in zip(results, pieces, strict=True)
    ]


def _part_lengths(
    size: Dim, lengths: Sequence[Dim], num_outputs: int | None, count: int
) -> Sequence[Dim]:
    if lengths and num_outputs is not None:
        raise ValueError("give either split or num_outputs, not both")
    wanted = len(lengths) or num_outputs
    if wanted is not None and wanted != count:
        raise ValueError(f"it has {count} outputs, but is asked for {wanted} parts")
    if lengths:
        return lengths
    if num_outputs is None:
        if isinstance(size, int) and size % count:
            raise ValueError(f"an axis of size {size} does not split into {count} equal parts")
        return [size // count] * count
    part = (size + count - 1) // count
    last = size - part * (count - 1)
    if isinstance(last, int) and last < 0:
        raise ValueError(f"an axis of size {size} does not fill {count - 1} parts of {part}")
    return [part] * (count - 1) + [last]


@op("Split", infer=_infer_split, rows=outside_axis, kind="view")
def split_1(
    x: Array, /, *, axis: int = 0, split: Sequence[int] = (), output_count: int
) -> tuple[Array, ...]:
    return _split(x, axis, split, None, output_count)


@op("Split", since=13, infer=_infer_split, rows=outside_axis, kind="view")
def split(
    x: Array,
    lengths: Array | None = None,
    /,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    given = () if lengths is None else integers(lengths, "split")
    return _split(x, axis, given, num_outputs, output_count)


def _split(
    x: Array, axis: int, lengths: Sequence[int], num_outputs: int | None, count: int
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    parts = _part_lengths(x.shape[axis], lengths, num_outputs, count)
    return tuple(cut(x, axis, lengths or fixed(tuple(parts)) or ()))


def cut(x: Array, axis: int, lengths: Sequence[int]) -> list[Array]:
    """Views of consecutive parts of a non-negative axis."""
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ValueError(f"split must be sizes that add up to {x.shape[axis]}, got {list(lengths)}")
    before = (_WHOLE,) * axis
    return [x[*before, start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _infer_concat(call: Call) -> Spec:
    parts = [call[index] for index in range(max(len(call.inputs), 1))]
    dtype = next((part.dtype for part in parts if part.dtype is not None), None)
    shapes = [part.shape for part in parts if part.shape is not None]
    if not shapes:
        return Spec(dtype)
    if len(set(map(len, shapes))) > 1:
        raise ValueError("all inputs must have the same rank")
    axis = normalize_axis(call.attributes["axis"], len(shapes[0]))
    all_known = len(shapes) == len(parts)
    # The other axes are those of any part with elements, or of the first part if none has any.
    full = [shape for shape in shapes if all(sizes.least(dim) >= 1 for dim in shape)]
    candidates = [shapes[0], *(shape for shape in shapes if 0 not in shape)]

    def size(index: int) -> Dim:
        if index == axis:
            return sum(shape[axis] for shape in shapes) if all_known else sizes.unknown()
        if full:
            return _common_size([shape[index] for shape in full], index)
        same = all_known and len({shape[index] for shape in candidates}) == 1
        return shapes[0][index] if same else sizes.unknown()

    result = Spec(dtype, tuple(map(size, range(len(shapes[0])))))
    return propagate(result, lambda *contents: concat(*contents, axis=axis), *parts)


def _common_size(dims: Sequence[Dim], axis: int) -> Dim:
    """The simplest expression among sizes that must be equal."""
    numbers = sorted({dim for dim in dims if isinstance(dim, int)})
    if len(numbers) > 1:
        raise ValueError(f"all inputs must have the same size on axis {axis}, got {numbers}")
    return numbers[0] if numbers else dims[0]


def _concat_rows(call: Call) -> Iterator[BatchAxis]:
    return axes_except(call, [call.attributes["axis"]], inputs=range(len(call.inputs)))


@op("Concat", infer=_infer_concat, rows=_concat_rows, kind="move")
def concat_1(*parts: Array, axis: int = 1) -> Array:
    return concat(*parts, axis=axis)


@op("Concat", since=4, infer=_infer_concat, rows=_concat_rows, kind="move")
def concat(*parts: Array, axis: int) -> Array:
    try:
        if not all(part.size for part in parts):
            shape = joined_shape([part.shape for part in parts], axis)
            # The type of a placeholder still has to match.
            stub = replaced(shape, normalize_axis(axis, len(shape)), 0)
            parts = tuple(part if part.size else part.reshape(stub) for part in parts)
            return np.concatenate(parts, axis, casting="no").reshape(shape)
        return np.concatenate(parts, axis, casting="no")
    except TypeError:
        given = ", ".join(map(describe, parts))
        raise ValueError(f"all inputs must have the same type, got {given}") from None


def joined_shape(shapes: Sequence[tuple[int, ...]], axis: int) -> tuple[int, ...]:
    """Concat's result. As in ONNX Runtime, a part with no elements may differ on the other axes.

    Models pass such a placeholder for a cache that holds nothing yet.
    """
    if len(set(map(len, shapes))) > 1:
        raise ValueError("all inputs must have the same rank")
    axis = normalize_axis(axis, len(shapes[0]))
    full = [shape for shape in shapes if 0 not in shape]
    joined = replaced((full or shapes)[0], axis, sum(shape[axis] for shape in shapes))
    agree = len({replaced(shape, axis) for shape in full}) <= 1
    if not agree or math.prod(joined) != sum(map(math.prod, full)):
        given = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"all inputs must have the same sizes except on axis {axis}, got {given}")
    return joined


def _infer_tile(call: Call) -> Spec:
    x, repeats = call[0], listed_dims(call[1])
    if x.shape is None or repeats is None:
        return Spec(x.dtype, unknown_shape(x.rank if repeats is None else len(repeats)))
    _require_repeats(repeats, len(x.shape))
    result = Spec(x.dtype, tuple(dim * n for dim, n in zip(x.shape, repeats, strict=True)))
    counts = call[1].constant
    return result if counts is None else propagate(result, lambda content: tile(content, counts), x)


def _tile_rows(call: Call) -> Iterator[BatchAxis]:
    for axis in range(rank_of(call)):
        yield BatchAxis({0: axis}, axis, broadcast=[0], stated=[(1, axis)])


@op("Tile", since=6, infer=_infer_tile, rows=_tile_rows, kind="move")
def tile(x: Array, repeats: Array, /) -> Array:
    return np.tile(x, tile_counts(repeats, x.ndim))


def tile_counts(repeats: Array, rank: int) -> Sequence[int]:
    counts = integers(repeats, "repeats")
    _require_repeats(counts, rank)
    return counts


def _require_repeats(repeats: Sequence[Dim], rank: int) -> None:
    require_sizes(repeats, "repeats")
    if len(repeats) != rank:
        raise ValueError(f"repeats must have an entry for each of {rank} axes, got {list(repeats)}")
