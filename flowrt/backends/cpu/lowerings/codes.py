"""Operators on integer codes other than products: conversions, arithmetic, tables and averages."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.backends.cpu.lowerings.spatial import sliding_window
from flowrt.backends.cpu.rewrites.qdq.groups import QUANTIZE, Scaling, constant_scaling, scaling_of
from flowrt.passes.rules.quantized_weights import DEQUANTIZE
from flowrt_kernels.dtypes import BYTE_TYPES, FLOAT32, DType
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.simd.kernels.movement.copy import reshape, with_dense_rows
from flowrt_kernels.simd.kernels.quantized import pointwise, pool
from flowrt_kernels.simd.kernels.quantized.requantize import encoding_of
from flowrt_kernels.simd.kernels.quantized.softmax import softmax, weight_planes
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View
from flowrt_kernels.specs import MAX_CONTENT

_CODE_TYPES = (*BYTE_TYPES, np.dtype(np.uint16), np.dtype(np.int16))


@lowering(*QUANTIZE, *DEQUANTIZE)
def conversion(site: Site) -> Lowered:
    node, graph, is_quantize = site.node, site.graph, site.node.op in QUANTIZE
    ends = site.spec(0), graph.spec(node.outputs[0])
    floats, codes = ends if is_quantize else ends[::-1]
    site.require_float32(1)
    site.require(floats.dtype == FLOAT32, "its real values are not float32")
    if (dtype := codes.dtype) is None or dtype not in _CODE_TYPES:
        raise Refusal("its codes are not integers of 8 or 16 bits")
    site.require_type(dtype, 2)
    site.require(not node.attributes.get("block_size"), "it has a scale for each block")
    site.require(node.attributes.get("precision", 0) in (0, 1), "it does not divide in float32")
    convert = pointwise.quantize if is_quantize else pointwise.dequantize
    axis, no_zero = node.attribute("axis"), np.zeros((), dtype)
    for_windows = any("strides" in n.operator.defaults for n in graph.consumers(node.outputs[0]))
    scaling = scaling_of(graph, node) if is_quantize and for_windows else None

    def launch(tape: Tape, x: View, scale: View, zero: View | None) -> View:
        if scaling and x.ndim > 2 and x.shape[1] > 1 and x.strides[1] != 1:
            return _quantize_images(tape, x, scaling)
        zero = tape.constant(no_zero) if zero is None else zero
        return convert(tape, x, _spread(scale, x, axis), _spread(zero, x, axis))

    tiny = isinstance(codes.size, int) and codes.size <= MAX_CONTENT
    return Lowered(launch, site.inputs(0, 1, 2), free=tiny)


def _quantize_images(tape: Tape, x: View, scaling: Scaling) -> View:
    """A convolution or a pool reads these codes, and wants their channels last."""
    planes = with_dense_rows(tape, reshape(tape, x, (*x.shape[:2], math.prod(x.shape[2:]))))
    scale, zero = scaling
    y = pointwise.quantize_images(tape, planes, scale.item(), encoding_of(zero), zero.dtype)
    return reshape(tape, y, x.shape)


def _spread(parameter: View, x: View, axis: int) -> View:
    """A scale or zero point, arranged to broadcast against `x`."""
    if parameter.shape in ((), (1,)):
        return parameter.restrided((), ())
    axis = x.axis(axis)
    if parameter.shape != x.shape[axis : axis + 1]:
        raise ValueError(
            f"a scale or zero point for each index of axis {axis} must have shape "
            f"[{x.shape[axis]}], got {list(parameter.shape)}"
        )
    later = x.ndim - 1 - axis
    return parameter.restrided(parameter.shape + (1,) * later, parameter.strides + (0,) * later)


def _scaling(site: Site, index: int, dtype: DType) -> Scaling:
    """The scale at `index`, and the optional zero point after it."""
    site.require_type(dtype, index + 1)
    if found := constant_scaling(
        site.graph, site.node.input(index), site.node.input(index + 1), dtype
    ):
        return found
    raise Refusal("a scale or zero point is not one constant number")


@lowering("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def arithmetic(site: Site) -> Lowered:
    a, b = (_scaling(site, index + 1, site.code_type(index)) for index in (0, 3))
    scale, zero = _scaling(site, 6, a.zero.dtype)
    left, right = (
        pointwise.Decoding(np.iinfo(s.zero.dtype).min, s.zero.item(), s.scale.item())
        for s in (a, b)
    )
    launch = partial(
        pointwise.combine,
        decodings=(left, right),
        scale=scale.item(),
        encoding=encoding_of(zero),
        multiply=site.node.op.endswith("Mul"),
    )
    return Lowered(launch, site.inputs(0, 3))


@lowering("flowrt.Lookup")
def table(site: Site) -> Lowered:
    for index in (0, 1):
        site.code_type(index)
    return Lowered(pointwise.look_up, site.inputs(0, 1), kind=site.kind)


@lowering("com.microsoft.QLinearSoftmax")
def quantized_softmax(site: Site) -> Lowered:
    dtype, axis = site.code_type(0), site.node.attribute("axis")
    given, (scale, zero) = _scaling(site, 1, dtype).scale, _scaling(site, 3, dtype)
    site.require(0 < given < np.inf, "its input's scale is not positive")
    planes, flattens = weight_planes(given), site.node.attribute("opset") < 13
    kernel = partial(softmax, scale=scale.item(), encoding=encoding_of(zero))

    def launch(tape: Tape, x: View) -> View:
        first = x.axis(axis)
        rows = reshape(tape, x, (*x.shape[:first], math.prod(x.shape[first:]))) if flattens else x
        return reshape(tape, kernel(tape, rows, tape.constant(planes), first), x.shape)

    return Lowered(launch, site.inputs(0))


def _averaging(site: Site) -> pool.Averaging:
    x, y = (_scaling(site, index, site.code_type(0)) for index in (1, 3))
    with np.errstate(all="ignore"):
        return pool.Averaging(x.zero.item(), (x.scale / y.scale).item(), encoding_of(y.zero))


def _in_layout(site: Site, launch: Callable[[Tape, View], View]) -> Lowered:
    """`launch` takes and gives the channels second, where the node may have them last."""

    def turned(tape: Tape, x: View) -> View:
        y = launch(tape, x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1))))
        return y.transpose((0, *range(2, x.ndim), 1))

    return Lowered(turned if site.node.attribute("channels_last") else launch, site.inputs(0))


@lowering("com.microsoft.QLinearAveragePool")
def average_pooling(site: Site) -> Lowered:
    window = sliding_window(site, site.node.attribute("kernel_shape"))
    site.require(math.prod(window.kernel) <= pool.MOST_CELLS, "its window is very large")
    padding, averaging = bool(site.node.attribute("count_include_pad")), _averaging(site)
    return _in_layout(site, lambda tape, x: pool.average_pool(tape, x, window, averaging, padding))


@lowering("com.microsoft.QLinearGlobalAveragePool")
def global_average_pooling(site: Site) -> Lowered:
    averaging = _averaging(site)
    return _in_layout(site, lambda tape, x: pool.mean(tape, x, range(2, x.ndim), averaging))


@lowering("com.microsoft.QLinearReduceMean")
def reduction(site: Site) -> Lowered:
    averaging, keep = _averaging(site), site.node.attribute("keepdims")
    listed: Sequence[int] = site.node.attribute("axes")

    def launch(tape: Tape, x: View) -> View:
        axes = {normalize_axis(axis, x.ndim) for axis in listed or range(x.ndim)}
        y = pool.mean(tape, x, axes, averaging)
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return y if keep else reshape(tape, y, kept)

    return Lowered(launch, site.inputs(0))
