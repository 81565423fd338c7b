"""Operators that add or remove cells at the borders of a tensor."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import (
    Item,
    distinct_axes,
    fixed,
    given_dims,
    integers,
    listed_dims,
    require_choice,
    require_sizes,
    scalar,
    zero,
)
from flowrt_kernels.ops.common.row_rules import axes_except, rank_of
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import Spec

Mode = Literal["constant", "reflect", "edge", "wrap"]
_MODES = get_args(Mode)


def _infer_pad(call: Call) -> Spec:
    require_choice("mode", call.attributes["mode"], _MODES)
    x = call[0]
    if x.shape is None:
        return Spec(x.dtype)
    pads = given_dims(call, 1, "pads")
    axes = fixed(given_dims(call, 3, "axes", default=tuple(range(len(x.shape)))))
    if pads is None or axes is None:
        return Spec(x.dtype, unknown_shape(x.rank))
    borders = _borders(pads, axes, len(x.shape), 0)
    shape = tuple(
        dim + before + after for dim, (before, after) in zip(x.shape, borders, strict=True)
    )
    require_sizes(shape, "the padded shape")
    return Spec(x.dtype, shape)


def _pad_rows(call: Call) -> Iterator[BatchAxis]:
    rank, pads = rank_of(call), given_dims(call, 1, "pads")
    axes = fixed(given_dims(call, 3, "axes", default=tuple(range(rank))))
    if pads is not None and axes is not None:
        borders = enumerate(_borders(pads, axes, rank, 0))
        yield from axes_except(call, [axis for axis, border in borders if border != (0, 0)])


@op("Pad", since=2, infer=_infer_pad, rows=_pad_rows, kind="move")
def pad_2(x: Array, /, *, pads: Sequence[int], mode: Mode = "constant", value: float = 0) -> Array:
    return _padded(x, _borders(pads, range(x.ndim), x.ndim, 0), mode, value)


@op("Pad", since=11, infer=_infer_pad, rows=_pad_rows, kind="move")
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    /,
    *,
    mode: Mode = "constant",
) -> Array:
    chosen = range(x.ndim) if axes is None else integers(axes, "axes")
    borders = _borders(integers(pads, "pads"), chosen, x.ndim, 0)
    fill = zero(x.dtype) if value is None or not value.size else scalar(value, "constant_value")
    return _padded(x, borders, mode, fill)


def _borders(
    pads: Sequence[Item], axes: Sequence[int], rank: int, nothing: Item
) -> list[tuple[Item, Item]]:
    """The cells to add before and after each axis."""
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads must have {2 * len(axes)} entries, two an axis, got {list(pads)}")
    borders = [(nothing, nothing)] * rank
    for index, axis in enumerate(distinct_axes(axes, rank)):
        borders[axis] = (pads[index], pads[index + len(axes)])
    return borders


def _padded(x: Array, borders: Sequence[tuple[int, int]], mode: Mode, fill: object) -> Array:
    """Negative borders crop, before the others are filled from what remains."""
    require_choice("mode", mode, _MODES)
    shape = [size + before + after for size, (before, after) in zip(x.shape, borders, strict=True)]
    require_sizes(shape, "the padded shape")
    kept = x[..., *(slice(max(-before, 0), min(after, 0) or None) for before, after in borders)]
    if list(kept.shape) == shape:
        return kept
    added = [(max(before, 0), max(after, 0)) for before, after in borders]
    if mode != "constant" and 0 not in shape:
        if not kept.size:
            raise ValueError(f"mode {mode!r} cannot pad an empty axis, got {list(kept.shape)}")
        return np.pad(kept, added, mode)
    result = np.full(shape, fill, x.dtype)
    if kept.size:
        inner = zip(added, kept.shape, strict=True)
        result[*(slice(before, before + size) for (before, _), size in inner)] = kept
    return result


def _infer_center_crop_pad(call: Call) -> Spec:
    x, target = call[0], listed_dims(call[1])
    if x.shape is None or target is None:
        return Spec(x.dtype, unknown_shape(x.rank))
    return Spec(x.dtype, tuple(_resized(x.shape, target, call.attributes["axes"])))


@op("CenterCropPad", since=18, infer=_infer_center_crop_pad, kind="move")
def center_crop_pad(x: Array, shape: Array, /, *, axes: Sequence[int] | None = None) -> Array:
    borders = []
    for old, new in zip(x.shape, _resized(x.shape, integers(shape, "shape"), axes), strict=True):
        # The odd cell is added to, or taken from, the end.
        before = (new - old) // 2 if new > old else -((old - new) // 2)
        borders.append((before, new - old - before))
    return _padded(x, borders, "constant", zero(x.dtype))


def _resized(
    shape: Sequence[Item], target: Sequence[Item], axes: Sequence[int] | None
) -> list[Item]:
    chosen = distinct_axes(range(len(shape)) if axes is None else axes, len(shape))
    if len(target) != len(chosen):
        raise ValueError(f"shape must have {len(chosen)} entries, one an axis, got {list(target)}")
    new = dict(zip(chosen, target, strict=True))
    return [new.get(axis, size) for axis, size in enumerate(shape)]
