"""ONNX Runtime's own QLinearConv, whose input and result may have their channels last."""

from functools import partial

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.microsoft.qlinear import infer_in_layout
from flowrt_kernels.ops.quantization import products
from flowrt_kernels.ops.spatial.windows import Ints

_infer = partial(infer_in_layout, "QLinearConv")


@microsoft_op(
    "QLinearConv", infer=_infer, rows=leading(0), flops=lambda node: flop_rules.conv(node, 3)
)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """The weights have their channels second in either layout."""
    window = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    convolve = products.qlinear_conv(auto_pad=auto_pad, dilations=dilations, group=group, **window)
    x = np.moveaxis(x, -1, 1) if channels_last else x
    y: Array = convolve(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)
    return np.moveaxis(y, 1, -1) if channels_last else y
