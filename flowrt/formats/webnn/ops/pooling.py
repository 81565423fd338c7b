"""Pooling. Padding is ignored, and a window that holds only padding gives 0."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.datatypes import BYTES, FLOATS
from flowrt.formats.webnn.operation import declare
from flowrt.formats.webnn.ops.checks import Layout, require_length, require_rank, to_layout
from flowrt.formats.webnn.ops.convolution import Window
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.sizes import Dim


def _pool(
    op: str,
    input: Term,
    window_dimensions: Sequence[int] | None = None,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    layout: Layout = "nchw",
    output_shape_rounding: Literal["floor", "ceil"] = "floor",
    output_sizes: Sequence[int] | None = None,
) -> Term:
    require_rank(4, input=input)
    require_length(2, window_dimensions=window_dimensions, output_sizes=output_sizes)
    x = to_layout(input, layout, "nchw").cast(FLOAT32)
    window = Window(window_dimensions or x.shape[2:], strides, dilations, pads)
    window = _rounded(window, x, output_shape_rounding == "ceil", output_sizes)
    return to_layout(_pooled(op, x, window).cast(input.dtype), "nchw", layout)


def _global_pool(op: str, input: Term, layout: Layout = "nchw") -> Term:
    require_rank(4, input=input)
    return to_layout(_whole_image(op, to_layout(input, layout, "nchw")), "nchw", layout)


declare("average_pool2d", partial(_pool, "AveragePool"), FLOATS)
declare("max_pool2d", partial(_pool, "MaxPool"), FLOATS + BYTES)
declare("l2_pool2d", partial(_pool, "LpPool"), FLOATS)
declare("global_average_pool", partial(_global_pool, "AveragePool"), FLOATS)
declare("global_max_pool", partial(_global_pool, "MaxPool"), FLOATS)


def _rounded(window: Window, x: Term, ceil: bool, wanted: Sequence[int] | None) -> Window:
    """Round up by padding the ends. ONNX's `ceil_mode` drops a window that WebNN keeps."""
    pads = list(window.pads)
    for axis, max_offsets in enumerate(window.max_offsets(x.shape[2:])):
        stride = window.strides[axis]
        short_by = -max_offsets % stride if isinstance(max_offsets, int) else stride - 1
        if wanted:
            choices: list[Dim] = [max_offsets // stride + 1, (max_offsets + short_by) // stride + 1]
            if wanted[axis] not in choices:
                raise ValueError(
                    f"output_sizes[{axis}] must be {choices[0]} (rounded down) or {choices[1]} "
                    f"(rounded up), got {wanted[axis]}"
                )
            ceil = wanted[axis] != choices[0]
        pads[2 * axis + 1] += short_by if ceil else 0
    return replace(window, pads=pads)


def _whole_image(op: str, x: Term) -> Term:
    return x.with_sizes("ReduceL2", [2, 3]) if op == "LpPool" else x.apply(f"Global{op}")


def _pooled(op: str, x: Term, window: Window) -> Term:
    if tuple(window.size) == x.shape[2:] and not any(window.pads):
        return _whole_image(op, x)
    if not all(isinstance(size, int) for size in window.size):
        raise ValueError(f"with padding, a dynamic input needs window_dimensions; it is {x}")
    attributes = {"kernel_shape": tuple(window.size), **window.attributes}
    if _always_meets_image(window, x):
        return x.apply(op, **attributes)
    return _pooled_over_padding(op, x, attributes)


def _always_meets_image(window: Window, x: Term) -> bool:
    sizes: Any = window.size
    narrow_pads = all(pad < sizes[index // 2] for index, pad in enumerate(window.pads))
    gaps = zip(x.shape[2:], window.dilations, strict=True)
    return narrow_pads and not any(isinstance(size, int) and size < gap for size, gap in gaps)


def _pooled_over_padding(op: str, x: Term, attributes: dict[str, Any]) -> Term:
    top, left, bottom, right = attributes.pop("pads")
    pads = x.assembly.sizes([0, 0, top, left, 0, 0, bottom, right])
    y = x.apply("Pad", pads, -math.inf if op == "MaxPool" else 0).apply(op, **attributes)
    if op == "LpPool":
        return y
    ones = x.assembly.filled((1, 1, *x.shape[2:]), 1, x.dtype)
    share = ones.apply("Pad", pads).apply("AveragePool", **attributes)
    zero = x.assembly.literal(0, x.dtype)
    return share.apply("Greater", 0).apply("Where", y if op == "MaxPool" else y / share, zero)
