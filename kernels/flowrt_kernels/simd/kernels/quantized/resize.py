"""Resize of bytes: nearest cells are copied, and other filters blend floats."""

from collections.abc import Sequence

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.ops.spatial.interpolation import Taps
from flowrt_kernels.ops.spatial.resize import BLENDING_ERROR, Method
from flowrt_kernels.simd.kernels.movement.gather import gather
from flowrt_kernels.simd.kernels.pointwise.elementwise import evaluate
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.simd.kernels.quantized.pointwise import dequantize, quantize
from flowrt_kernels.simd.kernels.spatial.resize import resample
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# `trunc(x + copysign(error, x))`, from `x` and the error.
_TRUNCATE = assemble(
    [
        Term("Abs", (0,)),
        Term("Add", (2, 1)),
        Term("Floor", (3,)),
        Term("Neg", (4,)),
        Term("Less", (0, 2)),
        Term("Where", (6, 5, 4)),
    ],
    [FLOAT32, FLOAT32],
)


def resize_bytes(tape: Tape, x: View, passes: Sequence[tuple[int, Taps]], method: Method) -> View:
    if method.mode == "nearest" and all(len(taps.cells) == 1 for _, taps in passes):
        order = x.order
        x = x.transpose(order)
        for axis, taps in passes:
            x = gather(tape, x, tape.own_constant(taps.cells[0].astype(INT64)), order.index(axis))
        return x.transpose([order.index(axis) for axis in range(x.ndim)])
    one, zero = tape.constant(np.ones((), FLOAT32)), tape.constant(np.zeros((), x.dtype))
    y = dequantize(tape, x, one, zero)
    for axis, taps in passes:
        y = resample(tape, y, axis, taps)
    if method.truncates:
        y = evaluate(tape, _TRUNCATE, [y, tape.constant(np.array(BLENDING_ERROR, FLOAT32))])
    return quantize(tape, y, one, zero)
