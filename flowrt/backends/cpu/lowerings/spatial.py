"""Convolution, pooling, resizing and instance normalization."""

from functools import partial

from flowrt.backends.cpu.joints import slot_of
from flowrt.backends.cpu.lowering import Lowered, Site, lowering
from flowrt.backends.cpu.terms import fused_activation
from flowrt.graph import Weight
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.convolution import spatial_part
from flowrt_kernels.ops.resize import CROP, Method, passes, plan_axes
from flowrt_kernels.ops.windows import Window
from flowrt_kernels.simd import pool, pool_global, winograd
from flowrt_kernels.simd.conv import convolve, pack_filters
from flowrt_kernels.simd.conv_transpose import convolve_transposed, pack_transposed
from flowrt_kernels.simd.copy import reshape
from flowrt_kernels.simd.resize import resample
from flowrt_kernels.simd.tape import Tape
from flowrt_kernels.simd.view import View
from flowrt_kernels.specs import Spec

_MOST_SPATIAL_AXES = 2


def _window(site: Site, kernel: tuple[int, ...]) -> Window | None:
    """None also if the attributes are faulty: the NumPy operator says how, if it ever runs."""
    stated = site.node.attributes.get("kernel_shape")
    if len(kernel) > _MOST_SPATIAL_AXES or (stated and stated != kernel) or not site.is_float32():
        return None
    try:
        return Window.from_attributes(site.node.attributes, kernel)
    except ValueError:
        return None


def _constant_filters(site: Site) -> tuple[Weight, Window, int] | None:
    weight, groups = site.weight(1), site.node.attribute("group")
    if weight is None or not weight.size:
        return None
    window = _window(site, weight.shape[2:])
    if window is None or groups < 1 or weight.shape[0] % groups:
        return None
    return weight, window, groups


@lowering("Conv", "flowrt.FusedConv")
def convolution(site: Site) -> Lowered | None:
    if (found := _constant_filters(site)) is None:
        return None
    weight, window, groups = found
    side = 0
    if groups == 1 and not site.settings.strict_math:
        shape = site.graph.spec(site.node.outputs[0]).shape
        size = Spec(shape=shape and shape[2:]).static_shape
        side = winograd.tile_side(weight.shape, window, size)
    filters = site.packed(
        weight, ("filters", window, groups, side), lambda w: pack_filters(w, window, groups, side)
    )
    activation, slot = fused_activation(site.node), slot_of(site.graph, site.node.outputs[0])

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return convolve(
            tape, x, filters, bias=bias, residual=residual, activation=activation, slot=slot
        )

    return Lowered(launch, site.inputs(0, 2, 3))


@lowering("ConvTranspose")
def transposed_convolution(site: Site) -> Lowered | None:
    if (found := _constant_filters(site)) is None:
        return None
    weight, window, groups = found
    filters = site.packed(
        weight, ("transposed", window, groups), lambda w: pack_transposed(w, window, groups)
    )
    extra = site.node.attribute("output_padding")
    size = spatial_part(site.node.attribute("output_shape"), len(weight.shape))

    def launch(tape: Tape, x: View, bias: View | None) -> View:
        return convolve_transposed(
            tape, x, filters, bias=bias, output_padding=extra, output_shape=size
        )

    return Lowered(launch, site.inputs(0, 2))


@lowering("MaxPool", "AveragePool")
def pooling(site: Site) -> Lowered | None:
    node = site.node
    window = _window(site, node.attribute("kernel_shape"))
    if window is None or any(node.outputs[1:]):
        return None
    if node.op == "MaxPool":
        return Lowered(partial(pool.max_pool, window=window), site.inputs(0))
    padding = bool(node.attribute("count_include_pad"))
    return Lowered(partial(pool.average_pool, window=window, count_padding=padding), site.inputs(0))


@lowering("GlobalAveragePool")
def global_average(site: Site) -> Lowered | None:
    return Lowered(pool_global.global_average, site.inputs(0)) if site.is_float32() else None


@lowering("ReduceMean", "ReduceSum")
def reduction(site: Site) -> Lowered | None:
    get, keep = site.node.attributes.get, site.node.attribute("keepdims")
    reduce = pool_global.mean if site.node.op == "ReduceMean" else pool_global.summed

    def launch(tape: Tape, x: View, given: Array | None) -> View:
        listed = get("axes") if given is None else given.ravel().tolist()
        if not listed and get("noop_with_empty_axes"):
            return x
        axes = {x.axis(axis) for axis in listed or range(x.ndim)}
        y = reduce(tape, x, axes)
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return y if keep else reshape(tape, y, kept)

    return Lowered(launch, site.inputs(0), site.inputs(1)) if site.is_float32(0) else None


@lowering("InstanceNormalization")
def instance_normalization(site: Site) -> Lowered | None:
    launch = partial(pool_global.instance_norm, epsilon=site.node.attribute("epsilon"))
    return Lowered(launch, site.inputs(0, 1, 2)) if site.is_float32() else None


@lowering("Resize", "Upsample")
def resize(site: Site) -> Lowered | None:
    node, get = site.node, site.node.attribute
    if not site.is_float32(0) or node.operator.since < 9:
        return None
    if node.operator.since < 11:
        if get("mode") not in ("nearest", "linear"):
            return None
        method, axes, policy = Method(get("mode"), "asymmetric", None), None, "stretch"
        parameters = [node.input(1), ""]
    else:
        filtering = get("cubic_coeff_a"), bool(get("exclude_outside")), bool(get("antialias"))
        transform = get("coordinate_transformation_mode")
        method = Method(get("mode"), transform, get("nearest_mode"), *filtering)
        axes, policy, parameters = get("axes"), get("keep_aspect_ratio_policy"), site.inputs(2, 3)

    def launch(tape: Tape, x: View, scales: Array | None, sizes: Array | None) -> View:
        plan = plan_axes(x.shape, None, scales, sizes, axes, policy, method)
        for axis, taps in passes(x.shape, plan, method):
            x = resample(tape, x, axis, taps)
        return x

    return None if method.transform == CROP else Lowered(launch, site.inputs(0), parameters)
