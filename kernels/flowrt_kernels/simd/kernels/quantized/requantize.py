"""What becomes of a tile of int32 sums: it is stored as it is, as float32, or as 8-bit codes.

A launcher allocates its result with `sums_output`, `floats_output` or `codes_output`, and passes
the `arguments` for an `Output` parameter. Its kernel gives each tile to `store_tile`.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.compiler.integers import (
    Int32Vector,
    Int32Vectors,
    as_floats,
    load_integers,
    store_integers,
    to_floats,
    to_integers,
)
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    Vector,
    at_most,
    fma,
    high_half,
    load,
    low_half,
    pair,
    prefetch_near,
    rint,
    select,
    stack,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation, activate_late
from flowrt_kernels.simd.kernels.products.gemm import as_epilogue, per_column
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    Epilogue,
    finish_tile,
    shifted,
)
from flowrt_kernels.simd.runtime.tape import Argument, Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_SUMS, _FLOATS, _CODES = range(3)

# A byte in the low bits of this float adds its value to it.
_OFFSET, _OFFSET_BITS = 2**23, 0x4B00_0000


def sign_flip(dtype: DType) -> int:
    """XOR with this adds 128 to a signed code, which makes it unsigned. It leaves others alone."""
    return 128 if dtype == np.int8 else 0


class Encoding(NamedTuple):
    """The `zero` point, and the lowest and highest codes less that point."""

    zero: int
    low: float
    high: float


def encoding_of(zero: Array, low: int = -128, high: int = 255) -> Encoding:
    """For codes of the type of `zero`, clipped to `low` and then to `high`."""
    limits, point = np.iinfo(zero.dtype), int(zero.item())
    return Encoding(point, max(low, limits.min) - point, min(high, limits.max) - point)


class Addition(NamedTuple):
    """The parameters of a QLinearAdd of a product's codes and those of a residual."""

    product_scale: float
    residual_scale: float
    residual_zero: int
    result_scale: float
    encoding: Encoding


class Output(NamedTuple):
    """Where a matrix of sums goes, and in what `kind`. Strides count items."""

    kind: int
    result: Bytes
    stride: int
    factors: Floats
    floats: Epilogue
    encoding: Encoding
    residual: Bytes
    residual_stride: int
    residual_flip: int
    addition: Addition


class OutputViews(NamedTuple):
    """A new tensor whose last axis is the columns, and the `Output` that fills it."""

    result: View
    arguments: Argument


_NO_FLOATS = None, None, 0, NONE
_NO_ENCODING = Encoding(0, 0, 0)
_NO_RESIDUAL = None, 0, 0, Addition(0, 0, 0, 0, _NO_ENCODING)


def sums_output(tape: Tape, shape: Shape) -> OutputViews:
    result = tape.empty(shape, INT32)
    unused = None, _NO_FLOATS, _NO_ENCODING, _NO_RESIDUAL
    return OutputViews(result, (_SUMS, result, shape[-1], unused))


def floats_output(
    tape: Tape,
    shape: Shape,
    scale: View,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> OutputViews:
    """`activation(sums * scale + bias + residual)`. The scale is one value, or one per column."""
    result, factors = tape.empty(shape, FLOAT32), per_column(tape, scale, shape[-1])
    floats = as_epilogue(tape, shape, bias, residual, activation)
    unused = _NO_ENCODING, _NO_RESIDUAL
    return OutputViews(result, (_FLOATS, result, shape[-1], factors, floats, unused))


def codes_output(
    tape: Tape,
    shape: Shape,
    dtype: DType,
    factors: View,
    encoding: Encoding,
    residual: View | None = None,
    addition: Addition | None = None,
) -> OutputViews:
    """The codes of `sums * factors`, or their `addition` to a `residual` that broadcasts."""
    result, factors = tape.empty(shape, dtype), per_column(tape, factors, shape[-1])
    added: Argument = _NO_RESIDUAL
    if residual is not None and addition is not None:
        rows, flip = as_rows(tape, residual.broadcast_to(shape)), sign_flip(residual.dtype)
        unsigned = addition._replace(residual_zero=addition.residual_zero + flip)
        added = rows, rows.strides[0], flip, unsigned
    return OutputViews(result, (_CODES, result, shape[-1], factors, _NO_FLOATS, encoding, added))


@inline
def encode(steps: Vector, encoding: Encoding) -> Int32Vector:
    """The codes of values that are already divided by their scale. NaN gives the lowest."""
    return to_integers(_clipped(steps, encoding)) + encoding.zero


@inline
def _clipped(steps: Vector, encoding: Encoding) -> Vector:
    return at_most(select(steps > encoding.low, steps, encoding.low), encoding.high)


@inline
def rounded_product(a: Vector, b: Vector | float) -> Vector:
    """`a * b`, which is rounded even if it is added to something next, as it is in NumPy."""
    return fma(a, b, 0.0)


@inline
def prefetch_output(output: Output, row: int, column: int, height: int) -> None:
    """Fetch the lines that `store_tile` will need, while the tile's sums are worked out."""
    itemsize = 1 if output.kind == _CODES else 4
    for at in range(row, row + height):
        prefetch_near(output.result + (at * output.stride + column) * itemsize)
        if output.residual:
            prefetch_near(output.residual + at * output.residual_stride + column)


@inline
def store_tile(
    sums: Int32Vectors,
    output: Output,
    row: int,
    column: int,
    height: int,
    width: int,
    scales: int = 0,
    scale_stride: int = 0,
) -> None:
    """Store `height` rows of `width <= PANEL` sums, two vectors to a row.

    Floats may have a further factor for each row. `scales` is the address of the first.
    """
    corner = row * output.stride + column
    if output.kind == _SUMS:
        _store_sums(sums, Int32s(output.result) + corner, output.stride, height, width)
    elif output.kind == _FLOATS and width == PANEL:
        _store_floats(sums, output, row, column, height, PANEL, Floats(scales), scale_stride)
    elif output.kind == _FLOATS:
        _store_floats(sums, output, row, column, height, width, Floats(scales), scale_stride)
    elif width == PANEL:
        _store_codes(sums, output, row, column, height, PANEL)
    else:
        _store_codes(sums, output, row, column, height, width)


@inline
def _store_sums(sums: Int32Vectors, target: Int32s, stride: int, height: int, width: int) -> None:
    for i in range(height):
        store_integers(target + i * stride, sums[2 * i], width)
        store_integers(target + i * stride + LANES, sums[2 * i + 1], width - LANES)


@inline
def _factors(output: Output, column: int, width: int) -> tuple[Vector, Vector]:
    factors = output.factors + column
    return load(factors, width), load(factors + LANES, width - LANES)


@inline
def _store_floats(
    sums: Int32Vectors,
    output: Output,
    row: int,
    column: int,
    height: int,
    width: int,
    scales: Floats,
    scale_stride: int,
) -> None:
    """A row at a time, so that its values stay in registers."""
    values, (left, right) = stack(2), _factors(output, column, width)
    target = Floats(output.result) + row * output.stride + column
    for i in range(height):
        values[0] = rounded_product(to_floats(sums[2 * i]), left)
        values[1] = rounded_product(to_floats(sums[2 * i + 1]), right)
        if scales:
            values[0] = rounded_product(values[0], scales[i * scale_stride])
            values[1] = rounded_product(values[1], scales[i * scale_stride])
        epilogue = shifted(output.floats, row + i, column)
        finish_tile(values, target + i * output.stride, 0, 1, width, epilogue)
    activate_late(target, output.stride, height, width, output.floats.activation)


@inline
def _store_codes(
    sums: Int32Vectors, output: Output, row: int, column: int, height: int, width: int
) -> None:
    left, right = _factors(output, column, width)
    target = output.result + row * output.stride + column
    if output.residual:
        residual = output.residual + row * output.residual_stride + column
        for i in range(height):
            steps = pair(to_floats(sums[2 * i]) * left, to_floats(sums[2 * i + 1]) * right)
            _add(steps, residual, output, target, width)
            target, residual = target + output.stride, residual + output.residual_stride
        return
    for i in range(height):
        store_integers(target, encode(to_floats(sums[2 * i]) * left, output.encoding), width)
        if width > LANES:
            codes = encode(to_floats(sums[2 * i + 1]) * right, output.encoding)
            store_integers(target + LANES, codes, width - LANES)
        target += output.stride


@inline
def _add(steps: Vector, residual: Bytes, output: Output, target: Bytes, width: int) -> None:
    """A pair of `steps` is rounded to its own codes first, so the bytes are two operators'."""
    product_scale, residual_scale, residual_zero, result_scale, encoding = output.addition
    bits = _OFFSET_BITS | output.residual_flip
    low, high = load_integers(residual, width), load_integers(residual + LANES, width - LANES)
    centered = pair(as_floats(low ^ bits), as_floats(high ^ bits)) - (_OFFSET + residual_zero)
    total = rounded_product(rint(_clipped(steps, output.encoding)), product_scale)
    total += rounded_product(centered, residual_scale)
    total = _clipped(total / result_scale, encoding)
    store_integers(target, to_integers(low_half(total)) + encoding.zero, width)
    store_integers(target + LANES, to_integers(high_half(total)) + encoding.zero, width - LANES)
