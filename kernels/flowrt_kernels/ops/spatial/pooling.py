"""Pooling over sliding windows and over whole images, and its partial inverse."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import numpy as np

from flowrt_kernels.dtypes import INT64, Array, DType
from flowrt_kernels.ops.common.operands import channel_count, replaced, require_shape
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.ops.common.summation import mean
from flowrt_kernels.ops.spatial.windows import Ints, Line, Window
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec

# A sum of more terms along one axis is taken in double precision, so that it does not drift.
_SHORT_SUM = 64

_Index = tuple[slice, ...]


def _window_and_input(call: Call) -> tuple[Window, Shape]:
    window = Window.from_attributes(call.attributes)
    shape = call[0].shape
    return window, (unknown_shape(window.rank + 2) or ()) if shape is None else shape


def _infer_pool(call: Call) -> Spec:
    window, shape = _window_and_input(call)
    return Spec(call[0].dtype, shape[:2] + window.output_shape(shape[2:]))


def _infer_max_pool(call: Call) -> list[Spec]:
    pooled = _infer_pool(call)
    return [pooled, Spec(INT64, pooled.shape)][: call.output_count]


def _lines(window: Window, x: Array) -> list[tuple[int, Line]]:
    """Pooling is separable, so it runs one axis at a time, the most shrinking axis first."""
    before, _, counts = window.place(x.shape[2:])
    lines = enumerate(window.lines(x.shape[2:], before, counts), start=2)
    return sorted(lines, key=lambda item: item[1].windows / max(item[1].size, 1))


def _steps(line: Line) -> Iterator[tuple[slice, slice]]:
    """Pairs of windows and cells. It iterates over taps or over windows, whichever are fewer."""
    if line.kernel <= line.windows:
        return ((windows, cells) for _, windows, cells in line.by_tap())
    return ((slice(index, index + 1), line.cells(index)) for index in range(line.windows))


def _pool_axis(
    combine: np.ufunc,
    start: float,
    x: Array,
    axis: int,
    line: Line,
    term: Callable[[_Index, _Index], Array] | None = None,
    dtype: DType | None = None,
) -> Array:
    """Combine each window's cells, or else `term(windows, cells)`. Padding is never visited."""
    y = np.full(replaced(x.shape, axis, line.windows), start, x.dtype if dtype is None else dtype)
    lead = (slice(None),) * axis
    for windows, cells in _steps(line) if y.size else ():
        target = y[*lead, windows]
        part = term((*lead, windows), (*lead, cells)) if term else x[*lead, cells]
        if part.shape != target.shape:
            part = combine.reduce(part, axis, y.dtype, keepdims=True, initial=start)
        combine(target, part, out=target)
    return y


def _lowest(x: Array) -> float:
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf


def _max_pool_rows(call: Call) -> Iterable[BatchAxis]:
    """No batch axis if indices are output, since they count through the whole batch."""
    return leading(0)(call) if call.output_count == 1 else []


@op("MaxPool", infer=_infer_max_pool, rows=_max_pool_rows)
def max_pool(
    x: Array,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    output_count: int = 1,
) -> Array | tuple[Array, Array]:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    peaks = widen(x)
    if output_count == 1:
        for axis, line in _lines(window, x):
            peaks = _pool_axis(np.maximum, _lowest(x), peaks, axis, line)
        return peaks.astype(x.dtype, copy=False)
    if storage_order not in (0, 1):
        raise ValueError(f"storage_order must be 0 or 1, got {storage_order}")
    numbers = np.arange(x.size, dtype=np.min_scalar_type(x.size)).reshape(x.shape)
    for axis, line in _lines(window, x):
        peaks, numbers = _max_and_argmax(peaks, numbers, axis, line)
    found = numbers != np.iinfo(numbers.dtype).max
    if storage_order:
        image, channel, *place = np.unravel_index(numbers[found], x.shape)
        reversed_shape = x.shape[:2] + x.shape[:1:-1]
        numbers[found] = np.ravel_multi_index((image, channel, *place[::-1]), reversed_shape)
    return peaks.astype(x.dtype, copy=False), np.where(found, numbers.astype(INT64), -1)


def _max_and_argmax(x: Array, numbers: Array, axis: int, line: Line) -> tuple[Array, Array]:
    """Each window's largest value, and the lowest number among the cells that have it.

    Numbers are unsigned, and one with all its bits set means no cell.
    """
    peaks = _pool_axis(np.maximum, _lowest(x), x, axis, line)
    no_cell = ~numbers.dtype.type(0)

    def candidates(windows: _Index, cells: _Index) -> Array:
        below = (x[cells] != peaks[windows]) & ~np.isnan(x[cells])
        masked: Array = numbers[cells] | below * no_cell  # several times faster than np.where
        return masked

    return peaks, _pool_axis(np.minimum, no_cell, numbers, axis, line, candidates)


def window_sums(x: Array, window: Window) -> Array:
    sums = widen(x)
    for axis, line in _lines(window, x):
        long = min(line.kernel, line.size) > _SHORT_SUM
        sums = _pool_axis(np.add, 0, sums, axis, line, dtype=np.dtype(np.float64) if long else None)
    return sums


def cells_per_window(window: Window, shape: Ints, count_padding: bool) -> Array:
    """An average's divisors. What `ceil_mode` reads beyond the padding never counts."""
    grid = window.place(shape)
    counts = []
    for axis, (before, after, count) in enumerate(zip(*grid, strict=True)):
        low, high = (-before, shape[axis] + after) if count_padding else (0, shape[axis])
        starts, gap = np.arange(count) * window.strides[axis] - before, window.dilations[axis]
        first, stop = (
            np.clip(-((starts - end) // gap), 0, window.kernel[axis]) for end in (low, high)
        )
        counts.append((stop - first).astype(np.float64))  # Their product may be past int64.
    divisors: Array = reduce(np.multiply.outer, counts)
    return divisors


@op("AveragePool", infer=_infer_pool, rows=leading(0))
def average_pool(
    x: Array,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = window_sums(x, window)
    if sums.size:
        sums = sums / cells_per_window(window, x.shape[2:], bool(count_include_pad)).astype(
            sums.dtype
        )
    return sums.astype(x.dtype, copy=False)


def _norms(x: Array, p: float, lines: Iterable[tuple[int, Line]]) -> Array:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    norms: Array = np.abs(x.astype(np.float64))
    for axis, line in lines:
        norms = _norms_along(norms, p, axis, line)
    return norms.astype(x.dtype)


def _norms_along(x: Array, p: float, axis: int, line: Line) -> Array:
    """Each window is divided by its largest element, so that powers neither overflow nor vanish."""
    peaks = _pool_axis(np.maximum, 0, x, axis, line)
    scales = np.where((peaks > 0) & (peaks < np.inf), peaks, 1)
    sums = _pool_axis(np.add, 0, x, axis, line, lambda at, cells: (x[cells] / scales[at]) ** p)
    norms: Array = scales * sums ** (1 / p)
    return norms


@op("LpPool", infer=_infer_pool, rows=leading(0))
def lp_pool(
    x: Array,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: float = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _norms(x, p, _lines(window, x))


def _infer_global_pool(call: Call) -> Spec:
    shape = call[0].shape
    return Spec(call[0].dtype, None if shape is None else shape[:2] + (1,) * len(shape[2:]))


def _spatial_axes(x: Array) -> Ints:
    channel_count(x)  # refuses a rank below 2
    return tuple(range(2, x.ndim))


@op("GlobalAveragePool", infer=_infer_global_pool, rows=leading(0))
def global_average_pool(x: Array, /) -> Array:
    return np.asarray(mean(widen(x), _spatial_axes(x)), x.dtype)


@op("GlobalMaxPool", infer=_infer_global_pool, rows=leading(0))
def global_max_pool(x: Array, /) -> Array:
    return np.asarray(widen(x).max(_spatial_axes(x), keepdims=True, initial=_lowest(x)), x.dtype)


@op("GlobalLpPool", infer=_infer_global_pool, rows=leading(0))
def global_lp_pool(x: Array, /, *, p: float = 2) -> Array:
    sizes = [x.shape[axis] for axis in _spatial_axes(x)]
    whole = [Line(size, 1, size, stride=1, dilation=1, before=0) for size in sizes]
    return _norms(x, p, enumerate(whole, start=2))


def _infer_max_unpool(call: Call) -> Spec:
    window, shape = _window_and_input(call)
    if (given := call.optional(2)) is not None:
        return Spec(call[0].dtype, given.dims or unknown_shape(len(shape)))
    return Spec(call[0].dtype, shape[:2] + window.transposed_shape(shape[2:]))


@op("MaxUnpool", since=9, infer=_infer_max_unpool)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    /,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    require_shape(indices, "the indices", x.shape)
    window = Window.of(kernel_shape, strides, None, pads)
    if output_shape is None:
        shape = x.shape[:2] + window.place_transposed(x.shape[2:]).output
    else:
        shape = tuple(output_shape.ravel().tolist())
        if len(shape) != x.ndim or shape[:2] != x.shape[:2]:
            raise ValueError(
                f"output_shape must have {x.ndim} sizes and begin with {list(x.shape[:2])}, "
                f"got {list(shape)}"
            )
    y = np.zeros(shape, x.dtype)
    outside = indices[(indices < 0) | (indices >= y.size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for an output of {list(shape)}")
    y.reshape(-1)[indices] = x
    return y
