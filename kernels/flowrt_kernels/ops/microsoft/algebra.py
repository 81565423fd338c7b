"""Distances and inverses, which the standard lacks."""

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.elementwise import like_float_input
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.common.row_rules import aligned, leading
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def _infer_distances(call: Call) -> Spec:
    a, b = call[0].shape, call[1].shape
    return Spec(call[0].dtype, (a[0], b[0]) if a and b else None)


@microsoft_op("CDist", infer=_infer_distances, rows=leading(0), flops=flop_rules.matmul)
def distances(a: Array, b: Array, /, *, metric: str = "sqeuclidean") -> Array:
    """The distance from each row of A to each row of B."""
    require_choice("metric", metric, ("sqeuclidean", "euclidean"))
    squares = import_whole("scipy.spatial.distance").cdist(a, b, "sqeuclidean")
    return np.asarray(np.sqrt(squares) if metric == "euclidean" else squares, a.dtype)


@microsoft_op("Inverse", infer=like_float_input, rows=aligned(0, core=2))
@widened
def inverse(x: Array, /) -> Array:
    return np.linalg.inv(x)
