"""Convolution, pooling, resizing and sampling."""

from collections.abc import Callable
from functools import partial

from flowrt.backends.cpu.lowerings.concat_in_place import concat_slice_of
from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt.graph import Weight
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.convolution import spatial_part
from flowrt_kernels.ops.spatial.resize import CROP, Method, passes, plan_axes
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution import winograd
from flowrt_kernels.simd.kernels.convolution.conv import Filters, convolve, pack_filters
from flowrt_kernels.simd.kernels.convolution.transposed import convolve_transposed, pack_transposed
from flowrt_kernels.simd.kernels.convolution.volume import convolve_volume, pack_volume
from flowrt_kernels.simd.kernels.spatial import pool
from flowrt_kernels.simd.kernels.spatial.grid_sample import grid_sample
from flowrt_kernels.simd.kernels.spatial.resize import resample
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View
from flowrt_kernels.specs import Spec

_UP_TO_IMAGES, _VOLUMES = (1, 2), (3,)


def _window(site: Site, kernel: Shape, ranks: Shape = _UP_TO_IMAGES) -> Window | None:
    """None also if the attributes are faulty: the NumPy operator says how, if it ever runs."""
    stated = site.node.attributes.get("kernel_shape")
    if len(kernel) not in ranks or (stated and stated != kernel) or not site.is_float32():
        return None
    try:
        return Window.from_attributes(site.node.attributes, kernel)
    except ValueError:
        return None


def _constant_filters(
    site: Site, ranks: Shape = _UP_TO_IMAGES
) -> tuple[Weight, Window, int] | None:
    weight, groups = site.weight(1), site.node.attribute("group")
    if weight is None or not weight.size:
        return None
    window = _window(site, weight.shape[2:], ranks)
    if window is None or groups < 1 or weight.shape[0] % groups:
        return None
    return weight, window, groups


def _allows_winograd(site: Site) -> bool:
    """Winograd's method rounds differently, so it counts as a rewrite."""
    return site.settings.optimize and not site.settings.strict_math


def _output_size(site: Site) -> Shape | None:
    shape = site.graph.spec(site.node.outputs[0]).shape
    return Spec(shape=shape and shape[2:]).static_shape


@lowering("Conv", "flowrt.FusedConv")
def convolution(site: Site) -> Lowered | None:
    if (found := _constant_filters(site)) is None:
        return None
    weight, window, groups = found
    side = 0
    if groups == 1 and _allows_winograd(site):
        side = winograd.tile_side(weight.shape, window, _output_size(site))

    def pack(w: Array) -> Filters:
        return pack_filters(w, window, groups, side if side and winograd.suits(w) else 0)

    filters = site.packed(weight, ("filters", window, groups, side), pack)
    slot = concat_slice_of(site.graph, site.node.outputs[0])
    return _with_epilogue(site, partial(convolve, filters=filters, slot=slot))


@lowering("Conv", "flowrt.FusedConv")
def volume_convolution(site: Site) -> Lowered | None:
    if site.node.attribute("group") != 1 or (found := _constant_filters(site, _VOLUMES)) is None:
        return None
    weight, window, _ = found
    method = _allows_winograd(site), _output_size(site)
    filters = site.packed(
        weight, ("volume", window, method), lambda w: pack_volume(w, window, *method)
    )
    return _with_epilogue(site, partial(convolve_volume, filters=filters))


def _with_epilogue(site: Site, convolution: Callable[..., View]) -> Lowered:
    activation = fused_activation(site.node)

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return convolution(tape, x, bias=bias, residual=residual, activation=activation)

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


@lowering("GridSample")
def sampling(site: Site) -> Lowered | None:
    get = site.node.attribute
    plain = get("mode") in ("linear", "bilinear") and get("padding_mode") in ("zeros", "border")
    if not plain or site.spec(0).rank != 4 or not site.is_float32():
        return None
    aligned, border = bool(get("align_corners")), get("padding_mode") == "border"
    return Lowered(partial(grid_sample, align_corners=aligned, border=border), site.inputs(0, 1))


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
