"""Interpolation filters and sampling, for resizing, warping and deformable convolution."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import INT64, STRING, Array, DType
from flowrt_kernels.ops.common.operands import zero
from flowrt_kernels.ops.common.precision import widen


class Taps(NamedTuple):
    """The indices along one axis that each position reads, and their weights: [tap, *positions]."""

    cells: Array
    weights: Array


def filter_taps(positions: Array, mode: str, cubic_a: float = -0.75, stretch: float = 1) -> Taps:
    """A linear or cubic filter at each position, `stretch` times as wide as usual.

    The cells may lie outside the tensor: each operator has its own rule for those.
    """
    radius = math.ceil((2 if mode == "cubic" else 1) * stretch)
    offsets = np.arange(1 - radius, radius + 1).reshape((-1,) + (1,) * positions.ndim)
    below = np.floor(positions)
    d = np.abs(offsets.astype(positions.dtype) - (positions - below)) / stretch
    if mode == "cubic":
        # Factored, so that the weights at whole distances are exactly 0 and 1.
        near = (d - 1) * ((cubic_a + 2) * d * d - d - 1)
        far = cubic_a * (d - 1) * np.square(np.minimum(d, 2) - 2)
        weights = np.where(d < 1, near, far)
    else:
        weights = np.maximum(1 - d, 0)
    return Taps(below.astype(INT64) + offsets, weights)


def blendable(x: Array) -> Array:
    """`x` in floats that are wide enough to interpolate its values."""
    if x.dtype == STRING:
        raise ValueError("strings cannot be interpolated; use mode 'nearest'")
    x = widen(x)
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def saturate(values: Array, dtype: DType) -> Array:
    """Interpolated values as `dtype`, clipped because a cubic filter overshoots."""
    if dtype.kind not in "iu":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    result: Array = np.maximum(values, limits.min).astype(dtype)
    result[values >= limits.max] = limits.max
    return result


class Sampler:
    """Images [N, C, *spatial], stored channels-last so that one read takes every channel."""

    def __init__(self, images: Array) -> None:
        self._shape = images.shape[2:]
        cells = len(images) * math.prod(self._shape)
        # Reads that fall outside go to the last row.
        self._rows = np.empty((cells + 1, images.shape[1]), images.dtype)
        self._rows[-1] = zero(images.dtype)
        channels_last = np.moveaxis(images, 1, -1)
        self._rows[:-1].reshape(channels_last.shape)[...] = channels_last

    def read(self, image: Array | int, cells: Sequence[Array]) -> Array:
        """[*positions, C] from an image number and a cell on each axis. Outside is zero."""
        row, inside = image, np.asarray(True)
        for cell, size in zip(cells, self._shape, strict=True):
            row, inside = row * size + cell, inside & (cell >= 0) & (cell < size)
        return self._rows.take(np.where(inside, row, -1), axis=0)

    def blend(self, image: Array | int, axes: Sequence[Taps], combine: np.ufunc = np.add) -> Array:
        """The weighted sum over every combination of the axes' taps."""

        def term(corner: Sequence[tuple[Array, Array]]) -> Array:
            values = self.read(image, [cells for cells, _ in corner])
            values *= reduce(np.multiply, [weights for _, weights in corner])[..., None]
            return values

        terms = map(term, product(*(zip(*taps, strict=True) for taps in axes)))
        return reduce(lambda total, values: combine(total, values, out=total), terms)
