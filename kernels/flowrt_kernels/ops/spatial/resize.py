"""Resize and Upsample. Every mode is separable, so a tensor is resampled an axis at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common.operands import (
    distinct_axes,
    given_dims,
    require_choice,
    require_sizes,
)
from flowrt_kernels.ops.common.row_rules import axes_except, given, leading, rank_of
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.ops.spatial.interpolation import Taps, blendable, filter_taps, saturate
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim, unknown
from flowrt_kernels.specs import Spec

CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    CROP,
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# A scale such as 2.5 or 1/8 is stored exactly. One with a longer fraction stands for a number
# like 0.7, and is used in float32, where 10 * 0.7 is 7 and not a little less.
_EXACT_DENOMINATOR = 1024
BLENDING_ERROR = 2**-13
_MAX_FILTERED_CELLS = 2**16


class Axis(NamedTuple):
    old: int
    new: int
    scale: Fraction | float
    start: float = 0
    end: float = 1


@dataclass(frozen=True)
class Method:
    mode: str
    transform: str
    rounding: str | None
    """None before opset 11: down when enlarging and up when shrinking."""
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0

    @property
    def truncates(self) -> bool:
        """ONNX does not say how to round integers. ONNX Runtime's plain linear filter truncates."""
        return self.mode == "linear" and not self.antialias


def _scale(value: float) -> Fraction | float:
    if not 0 < value < math.inf:
        raise ValueError(f"scales must be positive and finite, got {value}")
    exact = Fraction(value)
    return exact if exact.denominator <= _EXACT_DENOMINATOR else value


def _scaled_length(old: int, scale: Fraction | float, extent: float = 1) -> int:
    if isinstance(scale, Fraction) and extent == 1:
        return old * scale.numerator // scale.denominator
    return math.floor(np.float32(old) * np.float32(extent) * np.float32(float(scale)))


def _positions(axis: Axis, transform: str) -> Array:
    """Where each new cell lies among the old ones."""
    old, new, scale, start, end = axis
    cells = np.arange(new, dtype=np.float64)
    if transform == CROP:
        along = cells / (new - 1) if new > 1 else cells + 0.5
        return (((1 - along) * start + along * end) * (old - 1)).astype(np.float32)
    if transform == "align_corners":
        return cells * (old - 1) / max(new - 1, 1)
    if transform == "pytorch_half_pixel" and new == 1:
        return cells
    # The rest scale about a point, given here among the new cells and among the old.
    new_origin, old_origin = {
        "asymmetric": (0, 0),
        "tf_half_pixel_for_nn": (-0.5, 0),
        "half_pixel_symmetric": ((new - 1) / 2, (old - 1) / 2),
    }.get(transform, (-0.5, -0.5))
    if isinstance(scale, Fraction):
        return (cells - new_origin) * scale.denominator / scale.numerator + old_origin
    return ((cells - new_origin) / scale).astype(np.float32).astype(np.float64) + old_origin


def _make_taps(axis: Axis, method: Method) -> Taps:
    positions = _positions(axis, method.transform)
    if method.mode == "nearest":
        rounding = _ROUNDINGS[method.rounding or ("ceil" if axis.scale < 1 else "floor")]
        cells, weights = rounding(positions).astype(INT64)[None], np.ones((1, axis.new))
    else:
        stretch = max(1, 1 / float(axis.scale)) if method.antialias else 1
        # Only a crop far larger than the image can make the filter so wide.
        if stretch > 1 and stretch * axis.new > max(_MAX_FILTERED_CELLS, 2 * axis.old):
            raise ValueError(
                f"antialiasing may span {_MAX_FILTERED_CELLS} cells of an axis of {axis.old}, "
                f"got {stretch * axis.new:.3g}"
            )
        cells, weights = filter_taps(positions, method.mode, method.cubic_a, stretch)
        if method.exclude_outside:
            weights[(cells < 0) | (cells >= axis.old)] = 0
        weights /= weights.sum(axis=0)
    return Taps(np.clip(cells, 0, axis.old - 1), weights)


# For a small image, making the taps costs more than using them.
_recent_taps = BoundedCache[Taps](2**22)


def _taps(axis: Axis, method: Method) -> Taps:
    if (taps := _recent_taps.get((axis, method))) is None:
        taps = _make_taps(axis, method)
        if (size := 1024 + taps.cells.nbytes + taps.weights.nbytes) < 2**18:
            _recent_taps.put((axis, method), taps, size)
    return taps


def _blend(x: Array, number: int, taps: Taps) -> Array:
    total = None
    for cells, weights in zip(taps.cells, taps.weights.astype(x.dtype), strict=True):
        term = x.take(cells, axis=number)
        if not weights.all():  # an infinity that is given no weight must not make a NaN
            term.swapaxes(0, number)[weights == 0] = 0
        term *= weights.reshape((-1,) + (1,) * (x.ndim - 1 - number))
        total = term if total is None else np.add(total, term, out=total)
    return x if total is None else total


def passes(old: Ints, axes: dict[int, Axis], method: Method) -> list[tuple[int, Taps]]:
    """The axes that change, in the order in which to resample them, each with its taps."""
    new = [axes[number].new if number in axes else size for number, size in enumerate(old)]
    changed = [n for n, axis in axes.items() if axis != (axis.old, axis.old, 1, 0, 1)]
    if 0 in new:
        return [(n, Taps(np.empty((0, new[n]), INT64), np.empty((0, new[n])))) for n in changed]
    if 0 in old:
        raise ValueError(f"an empty tensor cannot be resized to {new}")
    # Resampling an inner axis is slowest, so do it when the tensor is smallest.
    changed.sort(key=lambda n: (1, -n) if axes[n].new >= axes[n].old else (0, n))
    return [(n, _taps(axes[n], method)) for n in changed]


def _resample(x: Array, axes: dict[int, Axis], method: Method) -> Array:
    shape = [axes[number].new if number in axes else old for number, old in enumerate(x.shape)]
    if 0 in shape:
        return np.empty(shape, x.dtype)
    changed = dict(passes(x.shape, axes, method))
    if not changed:
        return x
    nearest = method.mode == "nearest"
    y = x if nearest else blendable(x)
    for number, taps in changed.items():
        y = y.take(taps.cells[0], axis=number) if nearest else _blend(y, number, taps)
    for number in changed if method.transform == CROP else ():
        positions = _positions(axes[number], CROP)
        outside = (positions < 0) | (positions > axes[number].old - 1)
        y.swapaxes(0, number)[outside] = method.extrapolation
    return y if nearest else saturate(_round(y, method) if x.dtype.kind in "iu" else y, x.dtype)


def _round(y: Array, method: Method) -> Array:
    if method.truncates:
        # A blend of equal cells may fall a rounding error short of them.
        return np.asarray(np.trunc(y + np.copysign(BLENDING_ERROR, y)))
    return np.asarray(np.rint(y))


def _check_count(name: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise ValueError(f"{name} must have {count} values, got {len(values)}")


def _fit(old: Sequence[int], new: Sequence[int], policy: str) -> list[tuple[int, Fraction]]:
    """Each axis's length and scale, from the sizes asked for."""
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    require_sizes(new, "sizes")
    scales = [Fraction(n, o) if o else Fraction(1) for n, o in zip(new, old, strict=True)]
    if policy == "stretch":
        return list(zip(new, scales, strict=True))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(math.floor(scale * length + Fraction(1, 2)), scale) for length in old]


def _scaled_dims(old: Sequence[Dim], scales: Sequence[float]) -> list[Dim]:
    def scaled(dim: Dim, scale: Fraction | float) -> Dim:
        if isinstance(dim, int):
            return _scaled_length(dim, scale)
        if isinstance(scale, Fraction):
            return dim * scale.numerator // scale.denominator
        return unknown()

    _check_count("scales", scales, len(old))
    return [scaled(dim, _scale(scale)) for dim, scale in zip(old, scales, strict=True)]


def _new_dims(call: Call, old: Sequence[Dim]) -> Sequence[Dim] | None:
    scales, sizes = call.optional(2), call.optional(3)
    if sizes is not None and sizes.dims:
        _check_count("sizes", sizes.dims, len(old))
        policy = call.attributes["keep_aspect_ratio_policy"]
        if policy == "stretch":
            return sizes.dims
        fixed = Spec(shape=tuple(old)).static_shape
        if fixed and sizes.constant is not None:
            return [length for length, _ in _fit(fixed, sizes.constant.ravel().tolist(), policy)]
    crops = call.attributes["coordinate_transformation_mode"] == CROP
    if scales is not None and scales.constant is not None and scales.constant.size and not crops:
        return _scaled_dims(old, scales.constant.ravel().tolist())
    return None


def _infer_resize(call: Call) -> Spec:
    x = call[0]
    if x.shape is None:
        return Spec(x.dtype)
    numbers = distinct_axes(call.attributes["axes"] or range(len(x.shape)), len(x.shape))
    new = _new_dims(call, [x.shape[number] for number in numbers]) or [unknown() for _ in numbers]
    changed = dict(zip(numbers, new, strict=True))
    return Spec(x.dtype, tuple(changed.get(number, dim) for number, dim in enumerate(x.shape)))


def _region(roi: Array | None, count: int) -> list[tuple[float, float]]:
    bounds = [] if roi is None else roi.ravel().tolist()
    _check_count(f"with {CROP}, roi", bounds, 2 * count)
    if not all(map(math.isfinite, bounds)):
        raise ValueError(f"roi must be finite, got {bounds}")
    return list(zip(bounds[:count], bounds[count:], strict=True))


def _by_scales(
    old: Sequence[int], scales: Sequence[float], region: Sequence[tuple[float, float]]
) -> list[tuple[int, Fraction | float]]:
    _check_count("scales", scales, len(old))
    axes = zip(old, map(_scale, scales), region, strict=True)
    return [(_scaled_length(n, scale, abs(end - start)), scale) for n, scale, (start, end) in axes]


def _resize_rows(call: Call) -> Iterator[BatchAxis]:
    """An axis whose scale is 1, or whose size is given and stays, is left as it is."""
    attributes, rank = call.attributes, rank_of(call)
    transform = attributes.get("coordinate_transformation_mode")
    if transform == CROP or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return
    axes = distinct_axes(attributes.get("axes") or range(rank), rank)
    yield from axes_except(call, axes)
    by_size = any(call[index].size != 0 for index in given(call, [3]))
    scales = given_dims(call, 1 if transform is None else 2, "scales") or ()
    for place, axis in enumerate(axes):
        if by_size or scales[place : place + 1] == (1,):
            yield BatchAxis({0: axis}, axis, stated=[(3, place)])


@op("Resize", since=11, infer=_infer_resize, rows=_resize_rows)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    /,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transform = coordinate_transformation_mode
    filtering = (cubic_coeff_a, bool(exclude_outside), bool(antialias))
    method = Method(mode, transform, nearest_mode, *filtering, extrapolation_value)
    plan = plan_axes(x.shape, roi, scales, sizes, axes, keep_aspect_ratio_policy, method)
    return _resample(x, plan, method)


def plan_axes(
    shape: Ints,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    axes: Ints | None,
    policy: str,
    method: Method,
) -> dict[int, Axis]:
    """Check Resize's inputs and attributes, and say what becomes of each axis."""
    require_choice("mode", method.mode, ("nearest", "linear", "cubic"))
    require_choice("coordinate_transformation_mode", method.transform, _TRANSFORMS)
    if method.rounding is not None:
        require_choice("nearest_mode", method.rounding, _ROUNDINGS)
    factors, lengths = ([] if v is None else v.ravel().tolist() for v in (scales, sizes))
    if bool(factors) == bool(lengths):
        raise ValueError(f"give one of scales and sizes, got {'both' if factors else 'neither'}")
    numbers = distinct_axes(axes or range(len(shape)), len(shape))
    old = [shape[number] for number in numbers]
    region = _region(roi, len(old)) if method.transform == CROP else [(0.0, 1.0)] * len(old)
    _check_count("scales" if factors else "sizes", factors or lengths, len(old))
    new = _by_scales(old, factors, region) if factors else _fit(old, lengths, policy)
    return {number: Axis(old[i], *new[i], *region[i]) for i, number in enumerate(numbers)}


def _infer_upsample(call: Call) -> Spec:
    x, scales = call[0], call.attributes.get("scales")
    if (given := call.optional(1)) is not None and given.constant is not None:
        scales = given.constant.ravel().tolist()
    if "height_scale" in call.attributes:
        scales = (1, 1, call.attributes["height_scale"], call.attributes["width_scale"])
    if scales is None or x.shape is None:
        return Spec(x.dtype, unknown_shape(x.rank))
    return Spec(x.dtype, tuple(_scaled_dims(x.shape, scales)))


@op("Upsample", since=7, infer=_infer_upsample, rows=_resize_rows)
def upsample_7(x: Array, /, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    require_choice("mode", mode, ("nearest", "linear", "bilinear"))
    new = _by_scales(x.shape, scales, [(0, 1)] * x.ndim)
    plan = {number: Axis(old, *new[number]) for number, old in enumerate(x.shape)}
    return _resample(x, plan, Method(mode.removeprefix("bi"), "asymmetric", None))


@op("Upsample", infer=_infer_upsample, rows=leading(0))
def upsample_1(
    x: Array, /, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Array:
    return upsample_7(x, scales=(1, 1, height_scale, width_scale), mode=mode)


@op("Resize", since=10, infer=_infer_upsample, rows=_resize_rows)
@op("Upsample", since=9, infer=_infer_upsample, rows=_resize_rows)
def upsample(x: Array, scales: Array, /, *, mode: str = "nearest") -> Array:
    return upsample_7(x, scales=scales.ravel().tolist(), mode=mode)
