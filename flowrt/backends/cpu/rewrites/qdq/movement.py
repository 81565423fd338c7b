"""Let nodes that only move or select elements work on codes: a DQ goes after them, a Q before.

Where a DQ then meets a Q, `tabulate` removes the pair, or makes it a table that requantizes.
"""

import numpy as np

from flowrt.backends.cpu.rewrites.qdq.groups import (
    QUANTIZE,
    Codes,
    Scaling,
    codes_of,
    constant_scaling,
    scaling_of,
    with_sources,
)
from flowrt.backends.cpu.rewrites.qdq.tables import look_up
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import is_op, keyed_by_content, producer
from flowrt.passes.rules.epilogues import as_activation, sole_source
from flowrt.passes.rules.quantized_weights import DEQUANTIZE
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.internal.tables import every_code
from flowrt_kernels.ops.spatial.resize import CROP

_MOVES = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "MaxPool"),
    *("Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("GlobalMaxPool", "Transpose", "Unsqueeze", "Upsample"),
)
_CLIPS = "Clip", "Relu"
_CHOICES = "Concat", "Where"
# With finite operands, these give finite results, and have integer forms.
_GROUPS = (
    "Add",
    "AveragePool",
    "Conv",
    "Gemm",
    "GlobalAveragePool",
    "MatMul",
    "Mul",
    "ReduceMean",
    "Sub",
)
# A Q is moved back over at most this many nodes, which bounds the search for its codes.
_REACH = 8


@rule(*_MOVES)
def dequantize_later(graph: Graph, node: Node) -> Proposal:
    x = codes_of(graph, node.inputs[0]) if node.inputs[0] not in graph.constants else None
    if x is None or not _only_moves(graph, node):
        return None
    fill = _fill(graph, node)
    if fill is not None and x.scaling.decode(x.scaling.encode(fill)) != fill:
        return None
    build = Builder(graph, node)
    moved = _move(graph, build, node, x.value(build), x.scaling)
    parameters = x.scaling.inputs(build)
    results = [build.add("DequantizeLinear", value, *parameters) for value in moved]
    return build.replace(with_sources(graph, [node]), *results, main=moved[0])


@rule("Shape", "Size")
def measure_codes(graph: Graph, node: Node) -> Proposal:
    """Otherwise the floats would be computed only to be measured."""
    if (dequantize := producer(graph, node.inputs[0], *DEQUANTIZE)) is None:
        return None
    build = Builder(graph, node)
    return build.replace([node], build.add(node.operator, dequantize.inputs[0], **node.attributes))


@rule(*QUANTIZE)
def quantize_earlier(graph: Graph, quantize: Node) -> Proposal:
    """Quantizing keeps the order of values, so it commutes with Clip and MaxPool too."""
    node = sole_source(graph, quantize.inputs[0], quantize)
    if node is None or not _commutes(graph, node):
        return None
    # Clip and MaxPool pass on a NaN, but not its code. Concat and Where may take any floats.
    follows = (_follows_codes(graph, value, node, _REACH) for value in _moved_inputs(node))
    if node.op not in _CHOICES and not all(follows):
        return None
    if (scaling := scaling_of(graph, quantize)) is None:
        return None
    build, moved = Builder(graph, node), _moved_inputs(node)
    made = {value: _quantized(graph, build, value, scaling) for value in dict.fromkeys(moved)}
    codes = [made[value] for value in moved]
    if node.op in _CHOICES:
        y = build.add(node.operator, *node.inputs[: -len(moved)], *codes, **node.attributes)
    elif clip := as_activation(graph, node):
        y = _clip(build, codes[0], scaling.encode(np.array(clip.params or (0, np.inf), FLOAT32)))
    else:
        (y,) = _move(graph, build, node, codes[0], scaling)
    return build.replace(with_sources(graph, [node, quantize]), y)


@rule("com.microsoft.QLinearConcat", "com.microsoft.QLinearWhere")
def open_qlinear_choice(graph: Graph, node: Node) -> Proposal:
    """Requantize each operand, which costs nothing where it has the result's parameters."""
    is_concat = node.op.endswith("Concat")
    starts, result = (range(2, len(node.inputs), 3), 0) if is_concat else ((1, 4), 7)
    build, codes = Builder(graph, node), []
    y = constant_scaling(graph, node.input(result), node.input(result + 1))
    for at in starts:
        x = constant_scaling(graph, node.input(at + 1), node.input(at + 2))
        if (
            x is None
            or y is None
            or not graph.spec(node.inputs[at]).dtype == x.zero.dtype == y.zero.dtype
        ):
            return None
        codes.append(_requantized(build, Codes(node.inputs[at], x), y))
    if is_concat:
        return (
            build.replace([node], build.add("Concat", *codes, **node.attributes)) if codes else None
        )
    return build.replace([node], build.add("Where", node.inputs[0], *codes))


def _quantized(graph: Graph, build: Builder, value: str, scaling: Scaling) -> str:
    if weight := graph.constants.get(value):
        return build.constant(keyed_by_content(scaling.encode(weight.read())))
    if x := codes_of(graph, value):
        return _requantized(build, x, scaling)
    return build.add("QuantizeLinear", value, *scaling.inputs(build))


def _requantized(build: Builder, x: Codes, y: Scaling) -> str:
    dtype = x.scaling.zero.dtype
    return look_up(build, x.value(build), dtype, y.encode(x.scaling.decode(every_code(dtype))))


def _only_moves(graph: Graph, node: Node) -> bool:
    """Whether each element of the results is one of the first input's, or Pad's `_fill`."""
    get = node.attributes.get
    if not is_op(node, *_MOVES) or not all(node.outputs):
        return False
    if node.op in ("Resize", "Upsample"):
        return get("mode", "nearest") == "nearest" and get("coordinate_transformation_mode") != CROP
    if node.op == "MaxPool":  # A window that misses the image gives minus infinity.
        padded = any(get("pads") or ()) or get("auto_pad", "").startswith("SAME")
        narrow = all(
            p < k for p, k in zip(get("pads") or (), 2 * get("kernel_shape", ()), strict=False)
        )
        return (
            len(node.outputs) == 1 and narrow and not (padded and max(get("dilations") or [1]) > 1)
        )
    return node.op != "Pad" or _fill(graph, node) is not None


def _fill(graph: Graph, node: Node) -> Array | None:
    """What a Pad fills with, if that is one constant."""
    if node.op != "Pad" or node.operator.since < 11:
        return None
    fill = graph.spec(node.inputs[2]).constant if node.input(2) else np.zeros((), FLOAT32)
    return fill.reshape(()) if fill is not None and fill.size == 1 else None


def _move(graph: Graph, build: Builder, node: Node, x: str, scaling: Scaling) -> tuple[str, ...]:
    others = list(node.inputs[1:])
    if (fill := _fill(graph, node)) is not None:
        others[1:2] = [build.constant(scaling.encode(fill))]
    return build.add_many(node.operator, len(node.outputs), x, *others, **node.attributes)


def _clip(build: Builder, x: str, bounds: Array) -> str:
    limits = np.iinfo(bounds.dtype)
    if bounds.tolist() == [limits.min, limits.max]:
        return x
    return build.add("Clip", x, *map(build.constant, bounds))


def _commutes(graph: Graph, node: Node) -> bool:
    if is_op(node, *_CLIPS):
        return as_activation(graph, node) is not None
    return is_op(node, *_CHOICES) or (len(node.outputs) == 1 and _only_moves(graph, node))


def _moved_inputs(node: Node) -> tuple[str, ...]:
    return {"Concat": node.inputs, "Where": node.inputs[1:]}.get(node.op, node.inputs[:1])


def _follows_codes(graph: Graph, value: str, reader: Node, reach: int) -> bool:
    """Whether a Q that moves back from `value` comes to a DQ, or to a QDQ group."""
    if codes_of(graph, value):
        return True
    if not reach or (node := sole_source(graph, value, reader)) is None:
        return False
    if _commutes(graph, node):
        return all(_follows_codes(graph, v, node, reach - 1) for v in set(_moved_inputs(node)))
    if not is_op(node, *_GROUPS) or not codes_of(graph, node.inputs[0]):
        return False
    weight = graph.constants.get(node.input(1))
    return not node.input(1) or bool(
        weight.quantized if weight else codes_of(graph, node.inputs[1])
    )
