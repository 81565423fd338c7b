"""Layer normalization and RMS normalization, over the trailing axes."""

import math

from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    load,
    single,
    splat,
    stack,
    store,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows, contiguous, reshape
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

# Independent partial sums hide the latency of addition, and lose less to rounding.
_CHAINS = 4
# Each lane sums 64 terms at most before its total joins a float64, so long rows do not drift.
_BLOCK = 64 * _CHAINS * LANES

# Outside these bounds, the squares may have overflowed or underflowed in float32.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-30, 1e38


def layer_norm(
    tape: Tape,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    centered: bool = True,
) -> View:
    """`scale` and `bias` broadcast to the axes from `axis` on. Not `centered` is RMS norm."""
    axis = x.axis(axis)
    inner = x.shape[axis:]
    rows, width = math.prod(x.shape[:axis]), math.prod(inner)
    source = as_rows(tape, reshape(tape, x, (rows, width)))
    scale, bias = _per_column(tape, scale, inner), bias and _per_column(tape, bias, inner)
    result = tape.empty(x.shape)
    tape.call(
        _normalize,
        rows if width else 0,
        (source, source.strides[0], result, width),
        (scale, bias, epsilon, centered),
        work=rows * width,
    )
    return result


def _per_column(tape: Tape, values: View, inner: Shape) -> View:
    if values.ndim > len(inner):
        if math.prod(values.shape[: -len(inner)]) != 1:
            raise ValueError(f"{values} does not broadcast to the normalized axes {list(inner)}")
        values = reshape(tape, values, values.shape[-len(inner) :])
    return contiguous(tape, values.broadcast_to(inner))


@kernel
def _normalize(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    stride: int,
    y: Floats,
    width: int,
    scale: Floats,
    bias: Floats,
    epsilon: float,
    centered: bool,
) -> None:
    for row in range(lo, hi):
        source, target = x + row * stride, y + row * width
        # Two passes, since the mean of squares less the squared mean cancels badly. The second
        # also finds the rounding error of the first, without which a constant row would not be 0.
        mean = _moments(source, width, 0.0)[0] if centered else single(0)
        error, squares = _moments(source, width, mean)
        error = error if centered else single(0)
        variance = max(squares - error * error, 0.0) + epsilon
        inverse = single(1.0 / math.sqrt(variance))
        if not fits_float32(variance):
            standardize_in_float64(source, target, 1, 0, width, epsilon, centered)
            source, mean, error, inverse = target, single(0), single(0), single(1)
        for at in range(0, width, LANES):
            count = width - at
            value = (load(source + at, count) - mean - error) * inverse * load(scale + at, count)
            store(target + at, value + load(bias + at, count) if bias else value, count)


@inline
def _moments(x: Floats, count: int, center: float) -> tuple[float, float]:
    """The means of `x - center` and of its square."""
    sums, squares = stack(_CHAINS), stack(_CHAINS)
    first = second = 0.0
    for start in range(0, count, _BLOCK):
        for i in range(_CHAINS):
            sums[i] = squares[i] = splat(0.0)
        end = min(start + _BLOCK, count)
        whole = end - end % (_CHAINS * LANES)
        for at in range(start, whole, _CHAINS * LANES):
            for i in range(_CHAINS):
                deviation = load(x + at + i * LANES) - center
                sums[i] += deviation
                squares[i] += deviation * deviation
        for at in range(whole, end, LANES):
            deviation = load(x + at, end - at, center) - center
            sums[0] += deviation
            squares[0] += deviation * deviation
        first += total((sums[0] + sums[1]) + (sums[2] + sums[3]))
        second += total((squares[0] + squares[1]) + (squares[2] + squares[3]))
    return single(first / count), single(second / count)


@inline
def fits_float32(variance: float) -> bool:
    return _LEAST_VARIANCE < variance < _MOST_VARIANCE


@noinline
def standardize_in_float64(
    x: Floats, y: Floats, rows: int, stride: int, width: int, epsilon: float, centered: bool
) -> None:
    """Give some rows, taken together, mean 0 and variance 1. It is slow, but suits any values."""
    mean = squares = 0.0
    for row in range(rows if centered else 0):
        for at in range(row * stride, row * stride + width):
            mean += x[at]
    mean /= rows * width
    for row in range(rows):
        for at in range(row * stride, row * stride + width):
            squares += (x[at] - mean) * (x[at] - mean)
    variance = squares / (rows * width) + epsilon
    inverse = 0.0 if variance == 0 else 1.0 / math.sqrt(variance)
    for row in range(rows):
        for at in range(row * stride, row * stride + width):
            y[at] = (x[at] - mean) * inverse
