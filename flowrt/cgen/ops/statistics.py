"""Means and norms that are exact for a constant row, and whose sums do not overflow.

They are summed in double, where the squares of narrower floats neither overflow nor vanish.
Doubles have nothing wider, so each row of them is scaled first.
"""

import math
from collections.abc import Sequence

from flowrt.cgen.elements import FLOAT64
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor
from flowrt_kernels.dtypes import DType


def term_count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def rescaled(
    emit: Emitter, x: Tensor, axes: Sequence[int], least: float = 0.0
) -> tuple[Tensor, Operand]:
    """`x / unit`, and each row's `unit`: a power of two near its largest magnitude or `least`."""
    if x.dtype != FLOAT64:
        return x, 1.0
    update = "isfinite(x) ? larger(total, fabs(x)) : total"
    finish = "total > 0 ? ldexp(1, ilogb(total)) : 1"
    unit = emit.fold(axes, FLOAT64.type(least), update, FLOAT64, finish, x=x)
    return emit.map("x / unit", FLOAT64, x=x, unit=unit), unit


def mean(emit: Emitter, x: Tensor, axes: Sequence[int], dtype: DType) -> Tensor:
    """The mean of nothing is 0, as in ONNX Runtime."""
    count = max(term_count(x, axes), 1)
    if x.dtype != FLOAT64:
        return emit.sum_in_double(axes, "x", dtype, "total / count", x=x, count=count)
    x, unit = rescaled(emit, x, axes)
    rough = emit.sum_in_double(axes, "x", FLOAT64, "total / count", x=x, count=count)
    # A correction beyond the first sum's error bound is rounding noise from terms that cancel.
    finish = "(fabs(total / count) <= fabs(rough) * drift ? rough + total / count : rough) * unit"
    given: dict[str, Operand] = {"count": count, "drift": count * math.ulp(1), "unit": unit}
    return emit.sum_in_double(axes, "x - rough", dtype, finish, x=x, rough=rough, **given)


def long_integer_mean(emit: Emitter, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Rounded towards zero. Quotients and remainders are summed apart, so neither overflows."""
    given: dict[str, Operand] = {"x": x, "count": x.dtype.type(max(term_count(x, axes), 1))}
    rest = emit.sum(axes, "x % count", x.dtype, **given)
    near = emit.sum(axes, "x / count", x.dtype, "total + rest / count", **given, rest=rest)
    if x.dtype.kind == "u":
        return near
    formula = "near - (near > 0 && rest % count < 0) + (near < 0 && rest % count > 0)"
    return emit.map(formula, x.dtype, near=near, rest=rest, count=given["count"])
