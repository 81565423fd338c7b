"""Batch, instance and layer normalization."""

from collections.abc import Sequence

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Axis
from flowrt.formats.webnn.datatypes import FLOATS
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import (
    Layout,
    checked_axes,
    checked_axis,
    moved_last,
    require_rank,
    require_shape,
    to_layout,
)
from flowrt_kernels.sizes import Shape


def _affine(x: Term, shape: Shape, scale: Term | None, bias: Term | None) -> tuple[Term, Term]:
    require_shape(shape, scale=scale, bias=bias)
    filled = x.assembly.filled
    return scale or filled(shape, 1, x.dtype), bias or filled(shape, 0, x.dtype)


@operation(FLOATS)
def batch_normalization(
    input: Term,
    mean: Term,
    variance: Term,
    scale: Term | None = None,
    bias: Term | None = None,
    epsilon: float = 1e-5,
    axis: Axis = 1,
) -> Term:
    channels = checked_axis(axis, input.rank)
    shape = (input.shape[channels],)
    require_shape(shape, mean=mean, variance=variance)
    statistics = (*_affine(input, shape, scale, bias), mean, variance)
    if input.rank == 1:
        row = input.reshaped([1, *shape])
        return row.apply("BatchNormalization", *statistics, epsilon=epsilon).reshaped(shape)
    order = [other for other in range(input.rank) if other != channels]
    order.insert(1, channels)
    y = input.transposed(order).apply("BatchNormalization", *statistics, epsilon=epsilon)
    return y.transposed(map(order.index, range(input.rank)))


@operation(FLOATS)
def instance_normalization(
    input: Term,
    scale: Term | None = None,
    bias: Term | None = None,
    epsilon: float = 1e-5,
    layout: Layout = "nchw",
) -> Term:
    require_rank(4, input=input)
    x = to_layout(input, layout, "nchw")
    y = x.apply("InstanceNormalization", *_affine(x, x.shape[1:2], scale, bias), epsilon=epsilon)
    return to_layout(y, "nchw", layout)


@operation(FLOATS)
def layer_normalization(
    input: Term,
    scale: Term | None = None,
    bias: Term | None = None,
    epsilon: float = 1e-5,
    axes: Sequence[Axis] | None = None,
) -> Term:
    over = checked_axes(range(1, input.rank) if axes is None else axes, input.rank)
    affine = _affine(input, tuple(input.shape[axis] for axis in over), scale, bias)
    if not over:  # each element is a layer of its own
        layers, vectors = input.reshaped([*input.shape, 1]), [t.reshaped([1]) for t in affine]
        return layers.apply("LayerNormalization", *vectors, epsilon=epsilon).reshaped(input.shape)
    x, back = moved_last(input, over)
    y = x.apply("LayerNormalization", *affine, axis=-len(over), epsilon=epsilon)
    return y.transposed(back)
