"""Integer convolutions with what follows them, which the CPU runs as one kernel."""

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.epilogues import activate
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.internal.fused import Params
from flowrt_kernels.ops.internal.portable import internal_op
from flowrt_kernels.ops.microsoft.qlinear import real_values
from flowrt_kernels.ops.quantization.products import conv_integer, infer_qlinear_conv, qlinear_conv
from flowrt_kernels.ops.quantization.quantize import encode, single, spread
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.ops.spatial.convolution import add_bias, conv_shape
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.specs import Spec


@internal_op(
    "QuantizedConv",
    infer=lambda call: Spec(FLOAT32, conv_shape(call)),
    prepared=True,
    rows=leading(0, 3),
    flops=flop_rules.conv,
)
@weights_at(1, 6)
def quantized_conv(
    once: Once,
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    scale: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    integer_bias: Array | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Params = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """As FusedConv, with `(ConvInteger(x, w, x_zero, w_zero) + integer_bias) * scale` for Conv."""
    window = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    sums = conv_integer(
        once, x, w, x_zero, w_zero, auto_pad=auto_pad, dilations=dilations, group=group, **window
    )
    y = add_bias(sums, integer_bias).astype(FLOAT32)
    y = add_bias(y if scale is None else y * spread(scale, y.shape, 1), bias)
    return activate(y if residual is None else y + residual, activation, activation_params)


@internal_op(
    "FusedQLinearConv",
    infer=infer_qlinear_conv,
    rows=leading(0, 9),
    flops=lambda node: flop_rules.conv(node, weights=3),
)
def fused_qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    residual_scale: Array | None = None,
    residual_zero: Array | None = None,
    sum_scale: Array | None = None,
    sum_zero: Array | None = None,
    /,
    *,
    clip: tuple[int, int] | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """QLinearConv, then QLinearAdd with a residual of the same shape, then Clip of the codes."""
    window = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    convolve = qlinear_conv(auto_pad=auto_pad, dilations=dilations, group=group, **window)
    y: Array = convolve(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)
    if sum_scale is not None and sum_zero is not None:
        total = real_values(y, y_scale, y_zero) + real_values(
            residual, residual_scale, residual_zero
        )
        y = encode(
            total / single(sum_scale, "the sum's scale"),
            single(sum_zero, "its zero point"),
            y.dtype,
        )
    return y if clip is None else y.clip(*clip)
