"""Why the wafer cannot run a node, whatever its sizes turn out to be."""

from collections.abc import Callable

import numpy as np

from flowrt.backends.wse import lowering
from flowrt.backends.wse.kernels.windows import MAX_SPATIAL_AXES
from flowrt.backends.wse.machine import DTYPES
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import BOOL, display_name
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec

# A mask is held as zeros and ones of the wafer's own type.
_HELD_TYPES = frozenset({*DTYPES.values(), BOOL})
_QUANTIZED = (np.dtype(np.int8), np.dtype(np.uint8))
_ATTENTION_ATTRIBUTES = ("is_causal", "scale", "q_num_heads", "kv_num_heads")


def refusal(graph: Graph, node: Node) -> str | None:
    if not lowering.has_operator(node):
        quantized = any(graph.spec(v).dtype in _QUANTIZED for v in (*node.reads, *node.writes))
        cause = ", since it has no 8-bit or 4-bit arithmetic" * quantized
        return f"there is no wafer kernel for {node.op}{cause}"
    moved = lowering.operands(graph, node)
    for value in (*moved, *node.writes):
        spec = graph.spec(value)
        if spec.kind != "tensor" or spec.dtype not in _HELD_TYPES:
            return f"it holds float32, 16-bit floats and masks, not {_type_name(spec)}"
        if spec.shape is None:
            return f"the rank of {value!r} is not known before the run"
    if not all(value in moved or _is_known(graph, value) for value in node.reads):
        return f"routes are fixed before the run, and this {node.op} depends on data"
    if not lowering.is_routed(node) and node.writes != node.outputs[:1]:
        return f"its {node.op} has only the first output"
    shapes = [graph.spec(value).shape or () for value in moved]
    needed = _FORMS[node.op](node, shapes) if node.op in _FORMS else None
    return needed and f"its {node.op} needs {needed}"


def _type_name(spec: Spec) -> str:
    if spec.kind != "tensor":
        return f"a {spec.kind}"
    return "an unknown type" if spec.dtype is None else display_name(spec.dtype)


def _is_known(graph: Graph, value: str) -> bool:
    spec = graph.spec(value)
    whole = spec.dtype is not None and spec.dtype.kind in "iu"
    return value in graph.constants or (whole and spec.content is not None)


def _broadcasting(node: Node, shapes: list[Shape]) -> str | None:
    return "the broadcasting of opset 7 or later" if node.operator.since < 7 else None


def _gemm(node: Node, shapes: list[Shape]) -> str | None:
    return "two matrices" if len(shapes[0]) != 2 or len(shapes[1]) != 2 else None


def _batch_norm(node: Node, shapes: list[Shape]) -> str | None:
    if node.attributes.get("training_mode"):
        return "inference mode"
    return None if len(shapes[0]) > 1 and node.attributes.get("spatial", 1) else "channels"


def _resize(node: Node, shapes: list[Shape]) -> str | None:
    return None if node.attribute("mode") == "nearest" else "the mode 'nearest'"


def _windowed(node: Node, shapes: list[Shape]) -> str | None:
    if len(shapes[0]) - 2 > MAX_SPATIAL_AXES:
        return f"at most {MAX_SPATIAL_AXES} spatial axes"
    stated = node.attributes.get("kernel_shape")
    if shapes[1:] and stated and stated != shapes[1][2:]:
        return "a kernel_shape that is the weights' own"
    return None


def _conv_transpose(node: Node, shapes: list[Shape]) -> str | None:
    if node.attribute("output_shape") or node.attribute("auto_pad").startswith("SAME"):
        return "explicit pads"
    return _windowed(node, shapes)


def _attention(node: Node, shapes: list[Shape]) -> str | None:
    defaults = node.operator.defaults
    for name, value in node.attributes.items():
        if name not in _ATTENTION_ATTRIBUTES and value != defaults[name]:
            return f"the default {name}"
    if node.input(6) or any(len(shape) != 4 for shape in shapes[:3]):
        return "inputs with an axis of heads, and no lengths"
    if any(node.inputs[4:]):
        plain = not node.input(3) and not node.attribute("is_causal")
        whole = [len(shape) for shape in shapes[3:]] == [4, 4]
        return None if plain and whole else "no mask beside a cache"
    if shapes[3:] and shapes[3][-1:] != shapes[1][2:3]:
        return "a mask as long as the keys"
    return None


# For operators that the wafer supports in part: each returns the requirement that a node misses.
_FORMS: dict[str, Callable[[Node, list[Shape]], str | None]] = {
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "Resize": _resize,
    "ConvTranspose": _conv_transpose,
    "Attention": _attention,
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _windowed),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "PRelu"), _broadcasting),
    **dict.fromkeys(("And", "Or", "Xor", "Equal", "Less", "Greater"), _broadcasting),
}
