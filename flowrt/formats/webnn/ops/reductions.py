"""Reductions, argmin and argmax, and cumulative sums."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Axis
from flowrt.formats.webnn.datatypes import FLOATS, NUMBERS, SUMMABLE
from flowrt.formats.webnn.operation import declare, operation
from flowrt.formats.webnn.ops.checks import checked_axes, checked_axis, signed
from flowrt_kernels.dtypes import INT64


def _top_bit_flipped(x: Term) -> Term:
    """Flip the sign bit, which maps the order of uint64 to that of int64, and back."""
    return x + 2**63 if x.dtype == np.uint64 else x


def _reduced(op: str, x: Term, axes: Sequence[int], keep: bool) -> Term:
    if op == "ReduceL1" and x.dtype.kind == "u":
        return _reduced("ReduceSum", x, axes, keep)
    flip = _top_bit_flipped if op in ("ReduceMax", "ReduceMin") else lambda term: term
    return flip(signed(flip(x)).with_sizes(op, axes, keepdims=int(keep)).cast(x.dtype))


def _reduction(
    op: str, input: Term, axes: Sequence[Axis] | None = None, keep_dimensions: bool = False
) -> Term:
    folded = checked_axes(range(input.rank) if axes is None else axes, input.rank)
    if not folded:  # each element is reduced by itself: L1 gives its absolute value
        return _reduced(op, input.with_sizes("Unsqueeze", [input.rank]), [input.rank], False)
    return _reduced(op, input, folded, keep_dimensions)


def _position(
    op: str,
    input: Term,
    axis: Axis,
    keep_dimensions: bool = False,
    output_data_type: Literal["int32", "int64"] = "int32",
) -> Term:
    x, along = signed(_top_bit_flipped(input)), checked_axis(axis, input.rank)
    return x.apply(op, axis=along, keepdims=int(keep_dimensions)).cast(output_data_type)


declare("reduce_sum", partial(_reduction, "ReduceSum"), SUMMABLE)
declare("reduce_product", partial(_reduction, "ReduceProd"), SUMMABLE)
declare("reduce_l1", partial(_reduction, "ReduceL1"), SUMMABLE)
declare("reduce_sum_square", partial(_reduction, "ReduceSumSquare"), SUMMABLE)
declare("reduce_max", partial(_reduction, "ReduceMax"), NUMBERS)
declare("reduce_min", partial(_reduction, "ReduceMin"), NUMBERS)
declare("reduce_mean", partial(_reduction, "ReduceMean"), FLOATS)
declare("reduce_l2", partial(_reduction, "ReduceL2"), FLOATS)
declare("reduce_log_sum", partial(_reduction, "ReduceLogSum"), FLOATS)
declare("reduce_log_sum_exp", partial(_reduction, "ReduceLogSumExp"), FLOATS)
declare("arg_max", partial(_position, "ArgMax"), NUMBERS)
declare("arg_min", partial(_position, "ArgMin"), NUMBERS)


@operation(SUMMABLE)
def cumulative_sum(
    input: Term, axis: Axis, exclusive: bool = False, reversed: bool = False
) -> Term:
    along = input.assembly.literal(checked_axis(axis, input.rank), INT64)
    sums = signed(input).apply("CumSum", along, exclusive=int(exclusive), reverse=int(reversed))
    return sums.cast(input.dtype)
