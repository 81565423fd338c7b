"""Reductions, global pooling, and the normalizations over an image's pixels."""

from functools import partial

from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.kernels.movement.copy import reshape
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
def global_pooling(site: Site) -> Lowered | None:
    return Lowered(_GLOBAL_POOLS[site.node.op], site.inputs(0)) if site.is_float32() else None


@lowering("ReduceMean", *_KINDS)
def reduction_over_axes(site: Site) -> Lowered | None:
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

    # A decoder's mask has one of these, which NumPy does in less time than recording takes.
    free = kind in (reduction.LARGEST, reduction.SMALLEST)
    return Lowered(launch, site.inputs(0), site.inputs(1), free) if site.is_float32(0) else None


@lowering("InstanceNormalization", "GroupNormalization")
def normalization(site: Site) -> Lowered | None:
    node = site.node
    # Before opset 21, GroupNormalization has a scale for each group.
    if node.op == "GroupNormalization" and (
        node.operator.since < 21 or node.attribute("stash_type") != 1
    ):
        return None
    groups = node.attributes.get("num_groups")
    launch = partial(group_norm, epsilon=node.attribute("epsilon"), groups=groups)
    return Lowered(launch, site.inputs(0, 1, 2)) if site.is_float32() else None
