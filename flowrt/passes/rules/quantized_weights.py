"""Fold quantized weights into constants that remember their codes: see `Weight.quantized`.

To every other rule, and to a back end without integer kernels, they are float32 weights.
"""

import ml_dtypes
import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import Quantized
from flowrt.passes.matching import all_float32, keyed_by_content
from flowrt.passes.proposal import Proposal, Replace, rule
from flowrt.passes.rules.layout import permutation
from flowrt_kernels.dtypes import DType

DEQUANTIZE = "DequantizeLinear", "com.microsoft.DequantizeLinear"
_CODE_TYPES = [*map(np.dtype, (np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4))]


@rule(*DEQUANTIZE)
def fold_dequantize(graph: Graph, node: Node) -> Proposal:
    if not all(value in graph.constants for value in node.reads):
        return None
    codes, scale, *given = (graph.constants[value] for value in node.reads)
    if codes.dtype not in _CODE_TYPES or not all_float32(graph, [node.inputs[1], *node.outputs]):
        return None
    zero = given[0] if given else _zeros(scale.shape, codes.dtype)
    form = _checked(codes, scale, zero, node.attribute("axis"), node.attributes.get("block_size"))
    return form and Replace([node], constants={node.outputs[0]: Weight.dequantized(form)})


@rule("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
def fold_quantized_view(graph: Graph, node: Node) -> Proposal:
    weight = graph.constants.get(node.inputs[0])
    if weight is None or (form := weight.quantized) is None:
        return None
    if node.op == "Transpose":
        axes = permutation(graph, node)
        return (
            Replace([node], constants={node.outputs[0]: weight.transposed(axes)}) if axes else None
        )
    shape = graph.spec(node.outputs[0]).static_shape
    if shape is None or not all(value in graph.constants for value in node.reads):
        return None
    if form.axis is not None and (form.block_size or not _agree(shape, weight.shape, form.axis)):
        return None
    form = form._replace(codes=form.codes.reshaped(shape))
    return Replace([node], constants={node.outputs[0]: Weight.dequantized(form)})


def _agree(a: tuple[int, ...], b: tuple[int, ...], last_axis: int) -> bool:
    return a[: last_axis + 1] == b[: last_axis + 1]


def _zeros(shape: tuple[int, ...], dtype: DType) -> Weight:
    return Weight.derived("zeros", lambda: np.zeros(shape, dtype), dtype=dtype, shape=shape)


def _checked(
    codes: Weight, scale: Weight, zero: Weight, axis: int, block_size: int | None
) -> Quantized | None:
    """None if the operands do not fit each other, which the node then reports when it runs."""
    shape = codes.shape
    if zero.dtype != codes.dtype:
        return None
    if not block_size and {scale.shape, zero.shape} <= {(), (1,)}:
        scale, zero = (keyed_by_content(w.read().reshape(())) for w in (scale, zero))
        return Quantized(codes, scale, zero)
    if not -len(shape) <= axis < len(shape) or (block_size or 0) < 0:
        return None
    axis %= len(shape)
    wanted = shape[axis : axis + 1]
    if block_size:
        wanted = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    fits = scale.shape == zero.shape == wanted
    return Quantized(codes, scale, zero, axis, block_size or 0) if fits else None
