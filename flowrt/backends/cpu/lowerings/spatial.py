"""Convolution, pooling, resizing and sampling."""

import math
from collections.abc import Callable
from functools import partial

from flowrt.backends.cpu.lowerings.concat_in_place import concat_slice_of
from flowrt.backends.cpu.lowerings.formulas import expansion_activation, fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.graph import Weight
from flowrt_kernels.dtypes import BYTE_TYPES, Array
from flowrt_kernels.ops.spatial.convolution import spatial_part
from flowrt_kernels.ops.spatial.resize import CROP, Method, passes, plan_axes
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution import sliding, winograd
from flowrt_kernels.simd.kernels.convolution.conv import (
    Filters,
    convolve,
    pack_bfloat16_filters,
    pack_filters,
)
from flowrt_kernels.simd.kernels.convolution.depthwise import pack_depthwise
from flowrt_kernels.simd.kernels.convolution.transposed import convolve_transposed, pack_transposed
from flowrt_kernels.simd.kernels.convolution.volume import convolve_volume, pack_volume
from flowrt_kernels.simd.kernels.products import bfloat16, gemm
from flowrt_kernels.simd.kernels.quantized import pool as code_pool
from flowrt_kernels.simd.kernels.quantized.resize import resize_bytes
from flowrt_kernels.simd.kernels.spatial import pool
from flowrt_kernels.simd.kernels.spatial.grid_sample import grid_sample
from flowrt_kernels.simd.kernels.spatial.resize import resample
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View
from flowrt_kernels.specs import Spec


def sliding_window(site: Site, kernel: Shape, most_axes: int = 2) -> Window:
    """Faulty attributes are only refused here. The NumPy operator reports them, if it ever runs."""
    site.require(1 <= len(kernel) <= most_axes, f"its window has {len(kernel)} axes")
    stated = site.node.attributes.get("kernel_shape")
    site.require(not stated or stated == kernel, "its kernel_shape is not that of its weights")
    try:
        return Window.from_attributes(site.node.attributes, kernel)
    except ValueError as error:
        raise Refusal(str(error)) from error


def constant_filters(site: Site, index: int = 1, most_axes: int = 2) -> tuple[Weight, Window, int]:
    weight, groups = site.constant(index, "weights"), site.node.attribute("group")
    window = sliding_window(site, weight.shape[2:], most_axes)
    site.require(weight.size, "its weights are empty")
    site.require(groups >= 1 and not weight.shape[0] % groups, "its group is not valid")
    return weight, window, groups


def _allows_winograd(site: Site) -> bool:
    """Winograd's method rounds differently, so it counts as a rewrite."""
    return site.settings.optimize and not site.settings.strict_math


def _output_size(site: Site) -> Shape | None:
    shape = site.graph.spec(site.node.outputs[0]).shape
    return Spec(shape=shape and shape[2:]).static_shape


@lowering("Conv", "flowrt.FusedConv")
def convolution(site: Site) -> Lowered:
    site.require_float32()
    weight, window, groups = constant_filters(site, most_axes=3)
    if len(weight.shape) == 5:
        site.require(groups == 1, "it is a 3-D convolution with groups")
        return _volume_convolution(site, weight, window)
    # A layer of few channels sees the raw signal, whose rounding costs the most accuracy.
    side, (count, channels, *kernel) = 0, weight.shape
    paired = (
        site.uses_bfloat16 and groups == 1 and bfloat16.pays(channels, count * math.prod(kernel))
    )
    if groups == 1 and _allows_winograd(site):
        side = winograd.tile_side(weight.shape, window, _output_size(site), paired)

    def pack(w: Array) -> Filters:
        if side and winograd.suits(w):
            return pack_filters(w, window, groups, side)
        return pack_bfloat16_filters(w, window) if paired else pack_filters(w, window, groups)

    filters = site.packed(weight, ("filters", window, groups, side), pack)
    slot = concat_slice_of(site.graph, site.node.outputs[0])
    return _with_epilogue(site, partial(convolve, filters=filters, slot=slot), filters.arithmetic)


def _volume_convolution(site: Site, weight: Weight, window: Window) -> Lowered:
    method = _allows_winograd(site), _output_size(site)
    filters = site.packed(
        weight, ("volume", window, method), lambda w: pack_volume(w, window, *method)
    )
    return _with_epilogue(site, partial(convolve_volume, filters=filters), filters.flat.arithmetic)


def _with_epilogue(
    site: Site, convolution: Callable[..., View], arithmetic: float = 1.0
) -> Lowered:
    activation = fused_activation(site.node)

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return convolution(tape, x, bias=bias, residual=residual, activation=activation)

    return Lowered(launch, site.inputs(0, 2, 3), arithmetic=arithmetic)


@lowering("flowrt.ExpandedConv")
def expanded_convolution(site: Site) -> Lowered:
    weight, window, _ = constant_filters(site, 3)
    panels = site.packed(
        site.constant(1, "weights"), "expansion", lambda w: gemm.pack(w[..., 0, 0].T)
    )
    filters = site.packed(weight, "depthwise", pack_depthwise)
    padded = site.weights.form(site.constant(2, "biases"), "whole panels", sliding.pad_bias)
    activations = expansion_activation(site.node), fused_activation(site.node)

    def launch(tape: Tape, x: View, bias: View | None) -> View:
        expansion = sliding.Stage(panels, tape.constant(padded), activations[0])
        depthwise = sliding.Stage(filters, bias, activations[1])
        return sliding.expand_and_slide(tape, x, window, expansion, depthwise)

    return Lowered(launch, site.inputs(0, 4))


@lowering("ConvTranspose")
def transposed_convolution(site: Site) -> Lowered:
    site.require_float32()
    weight, window, groups = constant_filters(site)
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
def pooling(site: Site) -> Lowered:
    node = site.node
    if not (on_bytes := node.op == "MaxPool" and site.spec(0).dtype in BYTE_TYPES):
        site.require_float32()
    window = sliding_window(site, node.attribute("kernel_shape"))
    site.require(not any(node.outputs[1:]), "it also gives indices")
    if node.op == "MaxPool":
        kernel = code_pool.max_pool if on_bytes else pool.max_pool
        return Lowered(partial(kernel, window=window), site.inputs(0))
    padding = bool(node.attribute("count_include_pad"))
    return Lowered(partial(pool.average_pool, window=window, count_padding=padding), site.inputs(0))


@lowering("GridSample")
def sampling(site: Site) -> Lowered:
    get = site.node.attribute
    site.require_float32()
    site.require(get("mode") in ("linear", "bilinear"), "its mode is not linear")
    site.require(get("padding_mode") in ("zeros", "border"), "it pads by reflection")
    site.require(site.rank(0) == 4, "its input is not a batch of 2-D images")
    aligned, border = bool(get("align_corners")), get("padding_mode") == "border"
    return Lowered(partial(grid_sample, align_corners=aligned, border=border), site.inputs(0, 1))


@lowering("Resize", "Upsample")
def resize(site: Site) -> Lowered:
    node, get = site.node, site.node.attribute
    if site.spec(0).dtype not in BYTE_TYPES:
        site.require_float32(0)
    site.require(node.operator.since >= 9, "the vector kernel takes Upsample from opset 9 on")
    if node.operator.since < 11:
        site.require(get("mode") in ("nearest", "linear"), "its mode is not nearest or linear")
        method, axes, policy = Method(get("mode"), "asymmetric", None), None, "stretch"
        parameters = [node.input(1), ""]
    else:
        filtering = get("cubic_coeff_a"), bool(get("exclude_outside")), bool(get("antialias"))
        transform = get("coordinate_transformation_mode")
        method = Method(get("mode"), transform, get("nearest_mode"), *filtering)
        axes, policy, parameters = get("axes"), get("keep_aspect_ratio_policy"), site.inputs(2, 3)

    def launch(tape: Tape, x: View, scales: Array | None, sizes: Array | None) -> View:
        plan = plan_axes(x.shape, None, scales, sizes, axes, policy, method)
        if x.dtype in BYTE_TYPES:
            return resize_bytes(tape, x, passes(x.shape, plan, method), method)
        for axis, taps in passes(x.shape, plan, method):
            x = resample(tape, x, axis, taps)
        return x

    site.require(method.transform != CROP, "it also crops")
    return Lowered(launch, site.inputs(0), parameters)
