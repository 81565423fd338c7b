"""Reductions, global pooling, and the normalizations over an image's pixels."""

from functools import partial

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import BYTE_TYPES, FLOAT32, Array
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.simd.kernels.movement.copy import reshape
from flowrt_kernels.simd.kernels.pointwise import elementwise
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.simd.kernels.quantized.pool import global_max_of_codes
from flowrt_kernels.simd.kernels.statistics import reduction
from flowrt_kernels.simd.kernels.statistics.group_norm import group_norm
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_GLOBAL_POOLS = {
    "GlobalAveragePool": reduction.global_average,
    "GlobalMaxPool": reduction.global_max,
}
_KINDS = {
    "ReduceSum": reduction.SUM,
    "ReduceMax": reduction.LARGEST,
    "ReduceMin": reduction.SMALLEST,
}


@lowering(*_GLOBAL_POOLS)
def global_pooling(site: Site) -> Lowered:
    if site.node.op == "GlobalMaxPool" and site.spec(0).dtype in BYTE_TYPES:
        return Lowered(global_max_of_codes, site.inputs(0))
    site.require_float32()
    return Lowered(_GLOBAL_POOLS[site.node.op], site.inputs(0))


@lowering("ReduceMean", *_KINDS)
def reduction_over_axes(site: Site) -> Lowered:
    site.require_float32(0)
    get, keep = site.node.attributes.get, site.node.attribute("keepdims")
    kind = _KINDS.get(site.node.op)

    def launch(tape: Tape, x: View, given: Array | None) -> View:
        listed = get("axes") if given is None else given.ravel().tolist()
        if not listed and get("noop_with_empty_axes"):
            return x
        axes = {x.axis(axis) for axis in listed or range(x.ndim)}
        y = reduction.mean(tape, x, axes) if kind is None else reduction.reduce(tape, x, axes, kind)
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return y if keep else reshape(tape, y, kept)

    # A decoder's mask has a ReduceMax or ReduceMin, which NumPy runs faster than it is recorded.
    free = kind in (reduction.LARGEST, reduction.SMALLEST)
    return Lowered(launch, site.inputs(0), site.inputs(1), free)


@lowering("InstanceNormalization", "GroupNormalization")
def normalization(site: Site) -> Lowered:
    node = site.node
    site.require_float32()
    if node.op == "GroupNormalization":
        site.require(node.operator.since >= 21, "before opset 21 it has a scale for each group")
        site.require(node.attribute("stash_type") == 1, "its stash_type is not float32")
    groups = node.attributes.get("num_groups")
    launch = partial(group_norm, epsilon=node.attribute("epsilon"), groups=groups)
    return Lowered(launch, site.inputs(0, 1, 2))


@lowering("BatchNormalization")
def batch_normalization(site: Site) -> Lowered:
    """`(x - mean) * gain + bias`, in one pass."""
    node = site.node
    site.require_float32()
    training = len(node.outputs) > 1 or node.attributes.get("training_mode")
    site.require(not training, "it is in training mode")
    weights = [site.constant(index, "statistics") for index in range(1, 5)]
    shape = site.spec(0).shape or ()
    per_channel = len(shape) > 1 and all(weight.shape == shape[1:2] for weight in weights)
    site.require(per_channel, "its statistics are not known to be one for each channel")
    scale, bias, mean, variance = (w.read().reshape(-1, *[1] * (len(shape) - 2)) for w in weights)
    with np.errstate(all="ignore"):
        gain = (scale / np.sqrt(variance.astype(float) + node.attribute("epsilon"))).astype(FLOAT32)
    terms = Term("Sub", (0, 1)), Term("Mul", (4, 2)), Term("Add", (5, 3))
    program = assemble(terms, [FLOAT32] * 4)

    def launch(tape: Tape, x: View) -> View:
        return elementwise.evaluate(tape, program, [x, *map(tape.constant, (mean, gain, bias))])

    return Lowered(launch, site.inputs(0))
