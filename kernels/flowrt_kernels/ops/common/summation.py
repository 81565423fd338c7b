"""Sums, means and norms that avoid accumulated rounding error and intermediate overflow.

NumPy adds pairwise only along contiguous memory. Along any other axis it keeps one running total,
which in float32 is 1% off after a million terms.

Everything here takes float32 or float64, and keeps the summed axes with size 1. The ordinary
formula is tried first. A row for which it overflows or underflows is scaled by a power of two,
which is exact, and done again.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array

Axes: TypeAlias = tuple[int, ...]

LONGEST_RUN = 128
"""A running float32 total of this many terms is off by at most 4e-6 of their absolute sum."""
LONGEST_PRODUCT = 16384
"""The same for a matrix product, where BLAS spreads the terms over many totals."""
_PRODUCT_RUN = 2048

# Below these, a sum of squares may have lost terms that underflowed.
_LEAST_RELIABLE = {FLOAT32: 1e-30, np.dtype(np.float64): 1e-290}


def term_count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def plain_sum(x: Array, axes: Axes) -> Any:
    """A sum whose partial sums cannot overflow unless it does, as when no term is negative."""
    count = term_count(x, axes)
    if x.dtype != FLOAT32 or count <= LONGEST_RUN or _is_pairwise(x, axes, count):
        return np.add.reduce(x, axes, keepdims=True)
    runs = _run_sums(x, max((axis % x.ndim for axis in axes), key=x.shape.__getitem__))
    return np.add.reduce(runs, axes, np.float64, keepdims=True).astype(FLOAT32)


def _run_sums(x: Array, axis: int) -> Array:
    """Sum short runs of the axis in float32, which is faster than converting each term."""
    count = x.shape[axis] // LONGEST_RUN
    whole, rest = np.split(x, [count * LONGEST_RUN], axis)
    runs = whole.reshape(*x.shape[:axis], count, LONGEST_RUN, *x.shape[axis + 1 :])
    return np.concatenate([runs.sum(axis + 1), rest.sum(axis, keepdims=True)], axis)


def _is_pairwise(x: Array, axes: Axes, count: int) -> bool:
    return x.flags.c_contiguous and math.prod(x.shape[min(a % x.ndim for a in axes) :]) == count


def signed_sum(x: Array, axes: Axes) -> Any:
    """A sum that is safe when huge terms cancel."""
    total = plain_sum(x, axes)
    if np.isfinite(total).all():
        return total
    shift = term_count(x, axes).bit_length()
    return np.where(
        np.isfinite(total), total, np.ldexp(plain_sum(np.ldexp(x, -shift), axes), shift)
    )


def mean(x: Array, axes: Axes) -> Any:
    """The mean. It is exact if all terms are equal, and NaN if there are none."""
    rounded, remainder = _split_mean(x, axes)
    if x.dtype == FLOAT32:
        return rounded
    if np.isfinite(remainder).all():
        return rounded + remainder
    exponent = _exponents(x, axes, ~np.isfinite(remainder))
    rounded, remainder = _split_mean(np.ldexp(x, -exponent), axes)
    return np.ldexp(np.where(np.isfinite(remainder), rounded + remainder, rounded), exponent)


def _split_mean(x: Array, axes: Axes) -> tuple[Any, Any]:
    """The mean in the type of `x`, and its rounding error."""
    count = term_count(x, axes)
    wide = np.add.reduce(x, axes, np.float64, keepdims=True) / count
    if x.dtype != FLOAT32:
        remainder = plain_sum(x - wide, axes) / count
        # A remainder above the sum's error bound is only rounding noise from terms that cancel.
        spurious = np.abs(remainder) > np.abs(wide) * (count * math.ulp(1))
        return wide, np.where(spurious, 0, remainder)
    rounded = wide.astype(FLOAT32)
    return rounded, (wide - rounded).astype(FLOAT32)


def _exponents(x: Array, axes: Axes, rows: Array, least: float = 0.0) -> Any:
    """The binary exponent of the largest magnitude in each of `rows`, and 0 for other rows."""
    peaks = np.abs(x).max(axes, keepdims=True, initial=least, where=np.isfinite(x))
    return np.where(rows, np.frexp(peaks)[1], 0)


def _unreliable(total: Array) -> Any:
    return ~np.isfinite(total) | (total < _LEAST_RELIABLE[total.dtype])


def power_sum(x: Array, axes: Axes, p: int) -> tuple[Any, Any]:
    """The sum of `|x / 2**e| ** p`, where p is 1 or 2, and each row's exponent `e`."""
    power = np.abs if p == 1 else np.square
    total = plain_sum(power(x), axes)
    if not (rows := _unreliable(total)).any():
        return total, 0
    exponent = _exponents(x, axes, rows)
    return plain_sum(power(np.ldexp(x, -exponent)), axes), exponent


def unit_vectors(x: Array, axes: Axes, p: int) -> Any:
    """`x` over its L1 or L2 norm. A row of zeros stays as it is."""
    total, exponent = power_sum(x, axes, p)
    norm = total if p == 1 else np.sqrt(total)
    return (np.ldexp(x, -exponent) if np.any(exponent) else x) / np.where(norm == 0, 1, norm)


class Standardized(NamedTuple):
    y: Array
    """(x - mean) * inverse, as a new array. It is 0 for a constant row, even if epsilon is."""
    mean: Array
    variance: Array
    inverse: Array
    """1 / sqrt(variance + epsilon)"""


def standardize(x: Array, axes: Axes, epsilon: float, centre: bool = True) -> Standardized:
    """Without `centre` the mean is taken to be 0, as RMS normalization does."""
    deviations, average, variance = _moments(x, axes, centre)
    spread = variance + epsilon
    if not (rows := _unreliable(spread)).any():
        inverse = 1 / np.sqrt(spread)
        y = np.multiply(deviations, inverse, out=deviations if centre else None)
        return Standardized(y, average, variance, inverse)
    exponent = _exponents(x, axes, rows, math.sqrt(abs(epsilon)))
    deviations, average, variance = _moments(np.ldexp(x, -exponent), axes, centre)
    inverse = 1 / np.sqrt(variance + np.ldexp(x.dtype.type(epsilon), -2 * exponent))
    return Standardized(
        deviations * np.where(np.isinf(inverse), 0, inverse),
        np.ldexp(average, exponent),
        np.ldexp(variance, 2 * exponent),
        np.ldexp(inverse, -exponent),
    )


def _moments(x: Array, axes: Axes, centre: bool) -> tuple[Any, Any, Any]:
    """Deviations, mean and variance. A variance taken as a difference of squares would cancel."""
    count = term_count(x, axes)
    if not centre:
        variance = plain_sum(np.square(x), axes) / count
        return x, np.zeros_like(variance), variance
    average, remainder = _split_mean(x, axes)
    deviations = np.asarray(x - average)
    variance = plain_sum(np.square(deviations), axes) / count
    # The mean's rounding shows only in a row whose spread is small beside its mean.
    if (rows := np.abs(remainder) > 4 * np.finfo(x.dtype).eps * np.sqrt(variance)).any():
        remainder = np.where(rows, remainder, 0)
        deviations -= remainder
        average, variance = average + remainder, plain_sum(np.square(deviations), axes) / count
    return deviations, average, variance


def long_product(a: Array, b: Array) -> Array:
    """`a @ b`. A very long inner axis is taken in runs, which are added in float64."""
    depth = a.shape[-1]
    if depth <= LONGEST_PRODUCT or a.dtype != FLOAT32 or b.shape[-2:][0] != depth:
        return np.asarray(a @ b)
    runs = (slice(start, start + _PRODUCT_RUN) for start in range(0, depth, _PRODUCT_RUN))
    parts = (a[..., run] @ (b[run] if b.ndim == 1 else b[..., run, :]) for run in runs)
    return np.asarray(sum(parts, np.float64(0)), FLOAT32)
