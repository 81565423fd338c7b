"""Operators on an object detector's boxes: RoI pooling and non-maximum suppression."""

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common.operands import require_choice, scalar
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.spatial.interpolation import Sampler, Taps, filter_taps
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec

# A box's size decides how many points RoiAlign samples, so a huge box could exhaust memory.
MAX_SAMPLES_PER_SIDE = 1 << 22
# With more samples than this across a bin, merging those that read the same cell saves time.
_FEW_SAMPLES = 8


def _infer_pooled_boxes(call: Call) -> Spec:
    x, boxes, given = call[0], call[1], call.attributes
    bins = (
        given["pooled_shape"]
        if "pooled_shape" in given
        else (given["output_height"], given["output_width"])
    )
    count = boxes.shape[0] if boxes.shape else sizes.unknown()
    channels = x.shape[1] if x.shape and x.rank == 4 else sizes.unknown()
    return Spec(x.dtype, (count, channels, *bins))


def _check_boxes(x: Array, boxes: Array, columns: int, bins: Ints) -> None:
    if x.ndim != 4 or boxes.shape[1:] != (columns,):
        raise ValueError(
            f"the input must be [N, C, H, W] and rois [count, {columns}], "
            f"got {list(x.shape)} and {list(boxes.shape)}"
        )
    if len(bins) != 2 or min(bins) < 1:
        raise ValueError(f"the output's height and width must be positive, got {list(bins)}")
    if not np.isfinite(boxes).all():
        raise ValueError("rois must be finite, got an infinity or a NaN")


def _image_numbers(numbers: Array, batch: int) -> list[int]:
    outside = numbers[(numbers < 0) | (numbers >= batch)]
    if outside.size:
        raise IndexError(f"batch index {outside[0]} is out of range for a batch of {batch}")
    return [int(number) for number in numbers]


def _bin_taps(start: Array, bin_size: Array, bins: int, samples: int, size: int) -> Taps:
    """Evenly spaced samples in each bin of one axis. More than a cell outside, they read zero."""
    within = (np.arange(samples, dtype=start.dtype) + 0.5) * bin_size / samples
    positions = start + np.arange(bins, dtype=start.dtype)[:, None] * bin_size + within
    cells, weights = filter_taps(np.clip(positions, 0, size - 1), "linear")
    outside = (positions < -1) | (positions > size)
    return Taps(np.where(outside, -1, np.minimum(cells, size - 1)), weights)


def _merged(taps: Taps, mode: str) -> Taps:
    """The same result from taps [tap, bin, sample] that name each cell once, however many samples.

    A sum needs only a cell's total weight, and a maximum only its least and greatest.
    """
    if taps.cells.shape[-1] <= _FEW_SAMPLES:
        return taps
    merges = [np.add] if mode == "avg" else [np.minimum, np.maximum]
    bins = []
    for cells, weights in zip(*(part.swapaxes(0, 1) for part in taps), strict=True):
        order = np.argsort(cells, axis=None)
        distinct, starts = np.unique(cells.take(order), return_index=True)
        bins.append((distinct, [merge.reduceat(weights.take(order), starts) for merge in merges]))
    shape = (len(merges), len(bins), max(len(distinct) for distinct, _ in bins))
    merged = Taps(np.full(shape, -1), np.zeros(shape, taps.weights.dtype))
    for index, (distinct, totals) in enumerate(bins):
        # Spare places read zero for a sum, and repeat a cell for a maximum.
        places = np.arange(len(distinct) if mode == "avg" else shape[2])
        merged.cells[:, index, places] = distinct[places % len(distinct)]
        merged.weights[:, index, places] = np.take(totals, places, axis=1, mode="wrap")
    return merged


@op("RoiAlign", since=16, infer=_infer_pooled_boxes)
@widened
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    /,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    transform, bins = coordinate_transformation_mode, (output_height, output_width)
    require_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    require_choice("mode", mode, ("avg", "max"))
    _check_boxes(x, rois, 4, bins)
    if batch_indices.shape != rois.shape[:1]:
        raise ValueError(f"batch_indices must be [{len(rois)}], got {list(batch_indices.shape)}")
    corners = rois[:, [1, 0, 3, 2]] * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if transform == "output_half_pixel":
        extents = np.maximum(extents, 1)
    bin_sizes = extents / np.array(bins, extents.dtype)
    samples = np.full(starts.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(bin_sizes)
    most = (np.maximum(samples, 1.0) * bins).max(initial=0)
    if most > MAX_SAMPLES_PER_SIDE:
        raise ValueError(f"a box may take {MAX_SAMPLES_PER_SIDE} samples a side, got {most:.3g}")
    sampler = Sampler(x)
    # ONNX's own test fixes "max" as the largest weighted corner, not the largest blended sample.
    combine = np.add if mode == "avg" else np.maximum
    y = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for box, image in enumerate(_image_numbers(batch_indices, len(x))):
        if samples[box].min() < 1:
            continue
        rows, columns = (
            _bin_taps(starts[box, i], bin_sizes[box, i], bins[i], int(samples[box, i]), size)
            for i, size in enumerate(x.shape[2:])
        )
        rows, columns = _merged(rows, mode), _merged(columns, mode)
        rows = Taps(*(part[..., None, None] for part in rows))
        pooled = combine.reduce(sampler.blend(image, [rows, columns], combine), axis=(1, 3))
        y[box] = np.moveaxis(pooled / samples[box].prod() if mode == "avg" else pooled, -1, 0)
    return y


@op("RoiAlign", since=10, infer=_infer_pooled_boxes)
def roi_align_10(
    x: Array,
    rois: Array,
    batch_indices: Array,
    /,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _bin_slices(first: int, last: int, bins: int) -> list[slice]:
    """The cells that each bin touches, when the bins share `first` to `last` inclusive."""
    length = max(last - first + 1, 1)
    edges = [(i * length // bins, -(-(i + 1) * length // bins)) for i in range(bins)]
    return [slice(max(first + low, 0), max(first + high, 0)) for low, high in edges]


@op("MaxRoiPool", infer=_infer_pooled_boxes)
@widened
def max_roi_pool(
    x: Array, rois: Array, /, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Array:
    _check_boxes(x, rois, 5, pooled_shape)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for box, image in enumerate(_image_numbers(rois[:, 0], len(x))):
        left, top, right, bottom = map(int, corners[box])
        for i, rows in enumerate(_bin_slices(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(_bin_slices(left, right, pooled_shape[1])):
                if (cells := x[image, :, rows, columns]).size:
                    y[box, :, i, j] = cells.max(axis=(1, 2))
    return y


def _bounds(boxes: Array, centred: bool) -> Array:
    """[batch, 5, box]: two low bounds, two high bounds and the area."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))
    area = (high - low).prod(axis=-1, keepdims=True)
    return np.concatenate([low, high, area], axis=-1).swapaxes(1, 2)


def _suppress(bounds: Array, ranked: Array, limit: int, threshold: float) -> list[int]:
    """Keep the best box, drop all that overlap it too much, and repeat."""
    kept: list[int] = []
    bounds = bounds[:, ranked]
    while len(ranked) and len(kept) < limit:
        kept.append(int(ranked[0]))
        best, rest = bounds[:, :1], bounds[:, 1:]
        sides = np.maximum(np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2]), 0)
        shared = sides[0] * sides[1]
        stays = ~(shared / (best[4] + rest[4] - shared) > threshold)  # 0/0 is no overlap
        ranked, bounds = ranked[1:][stays], rest.compress(stays, axis=1)
    return kept


def _scalar(name: str, value: Array | None, default: float) -> float:
    return default if value is None else float(scalar(value, name))


@op("NonMaxSuppression", since=10, infer=lambda call: Spec(INT64, (sizes.unknown(), 3)))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    /,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(
            "boxes must be [batch, count, 4] and scores [batch, classes, count], "
            f"got {list(boxes.shape)} and {list(scores.shape)}"
        )
    if center_point_box not in (0, 1):
        raise ValueError(f"center_point_box must be 0 or 1, got {center_point_box}")
    limit = int(_scalar("max_output_boxes_per_class", max_output_boxes_per_class, 0))
    overlap = _scalar("iou_threshold", iou_threshold, 0)
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must be between 0 and 1, got {overlap}")
    bounds = _bounds(boxes, bool(center_point_box))
    eligible = scores > _scalar("score_threshold", score_threshold, -np.inf)
    if score_threshold is None:
        eligible |= scores == -np.inf
    selected: list[tuple[int, int, int]] = []
    for image, label in np.argwhere(eligible.any(axis=2)).tolist():
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        selected += [
            (image, label, box) for box in _suppress(bounds[image], ranked, limit, overlap)
        ]
    return np.array(selected, INT64).reshape(-1, 3)
