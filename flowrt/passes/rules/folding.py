"""Constant folding: compute at load time what does not depend on the feeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowrt.errors import FlowrtError
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.evaluate import bind_node
from flowrt.graph.weights import digest
from flowrt.passes.matching import is_op
from flowrt.passes.proposal import Declined, Proposal, Replace, rule
from flowrt.passes.rules.cleanup import fingerprint
from flowrt_kernels.dtypes import FLOAT32, STRING, Array, DType
from flowrt_kernels.specs import Value

# A folded result has at most this many elements, or else no more than its inputs together.
# The driver's budget limits the sum of all results.
MAX_GROWN_ELEMENTS = 2**20

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Once their shapes are inferred these cannot fail, so they can wait until a back end reads them.
_CANNOT_FAIL = (
    *("Add", "Cast", "Concat", "ConstantOfShape", "Expand", "Mul", "Neg"),
    *("Slice", "Sub", "Tile", "Transpose", *_RESHAPES),
)
# Their sizes depend on the data, but are in proportion to their inputs'.
_BOUNDED = ("Compress", "NonZero", "Unique")


@rule()
def fold_known_values(graph: Graph, node: Node) -> Proposal:
    """Inference has already worked out small results, such as the fixed part of a shape."""
    constants = {}
    for value in node.writes:
        array = graph.spec(value).constant
        if array is None or graph.spec(value).kind != "tensor":
            return None
        constants[value] = Weight.of(array)
    return Replace([node], constants=constants)


@rule()
def fold_constants(graph: Graph, node: Node) -> Proposal:
    if node.subgraphs or not node.operator.pure:
        return None
    if not all(value in graph.constants for value in node.reads):
        return None
    if reason := _too_costly(graph, node):
        return Declined(reason)
    sources = [graph.constants[value] for value in node.reads]
    if _can_wait(graph, node):
        spec = graph.spec(node.outputs[0])
        weight = _lazy_result(node, sources, np.dtype(spec.dtype), spec.static_shape or ())
        return Replace([node], constants={node.outputs[0]: weight})
    try:
        arrays = _evaluate(node, [source.read() for source in sources])
    except FlowrtError as error:
        # Leave the error to run time, since the node may be in a branch that is never taken.
        return Declined(str(error))
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return Declined("a result is not a tensor")
    keys = [source.key for source in sources]
    constants = {
        value: Weight.of(array, digest(_recipe(node, index), keys))
        for index, (value, array) in enumerate(zip(node.outputs, arrays, strict=True))
        if value
    }
    return Replace([node], constants=constants)


def _lazy_result(node: Node, sources: list[Weight], dtype: DType, shape: tuple[int, ...]) -> Weight:
    """It keeps what lets a back end pack a large matrix without a second copy."""

    def compute(*arrays: Array) -> Array:
        result: Array = _evaluate(node, arrays)[0]
        return result

    first = sources[0]
    if is_op(node, *_RESHAPES):
        return first.reshaped(shape)
    weight = Weight.derived(_recipe(node, 0), compute, *sources, dtype=dtype, shape=shape)
    if not weight.steps:  # The chain was too long, and has been computed.
        return weight
    if is_op(node, "Transpose") and len(shape) == 2:
        swaps = tuple(node.attributes.get("perm") or (1, 0)) == (1, 0)
        return replace(weight, transpose_of=first if swaps else None)
    if is_op(node, "Cast") and first.transpose_of:
        cast = _lazy_result(node, [first.transpose_of], dtype, shape[::-1])
        return replace(weight, transpose_of=cast)
    if is_op(node, "Cast") and (load := first.load_range):
        return replace(weight, load_range=lambda start, stop: compute(load(start, stop)))
    return weight


def _recipe(node: Node, output: int) -> str:
    # Two custom operators may share a name.
    version = id(node.operator) if node.operator.custom else node.operator.since
    given = [bool(value) for value in node.inputs]
    return repr((node.op, version, fingerprint(node), given, output, len(node.outputs)))


def _too_costly(graph: Graph, node: Node) -> str | None:
    if is_op(node, *_BOUNDED):
        return None
    if is_op(node, "StringConcat"):
        return "its text may double, though it has no more elements"
    limit = max(MAX_GROWN_ELEMENTS, sum(graph.constants[v].size for v in set(node.reads)))
    for value in node.writes:
        size = graph.spec(value).size
        if not isinstance(size, int):
            return f"the size of {value!r} is not known"
        if size > limit:
            return f"{value!r} would have {size} elements, past the limit of {limit}"
    return None


def _can_wait(graph: Graph, node: Node) -> bool:
    dtypes = [graph.spec(value).dtype for value in (*node.reads, *node.writes)]
    if len(node.outputs) != 1 or any(dtype is None or dtype == STRING for dtype in dtypes):
        return False
    to_bytes = dtypes[:2] == [FLOAT32, FLOAT32] and dtypes[-1] in (np.int8, np.uint8)
    if is_op(node, "DequantizeLinear") or (is_op(node, "QuantizeLinear") and to_bytes):
        x, scale, *zero = (graph.constants[value].shape for value in node.reads)
        axis = node.attributes.get("axis", 1)
        fits = scale == () or (len(scale) == 1 and scale == x[axis:][:1] and axis >= -len(x))
        return fits and zero in ([], [scale]) and not node.attributes.get("block_size")
    return is_op(node, *_CANNOT_FAIL)


def _evaluate(node: Node, arrays: Sequence[Array]) -> list[Value]:
    given = iter(arrays)
    inputs = [next(given) if value else None for value in node.inputs]
    with np.errstate(all="ignore"):
        return bind_node(node, lambda: inputs)(inputs)
