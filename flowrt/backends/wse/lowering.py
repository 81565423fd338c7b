"""Maps each ONNX operator that the wafer supports to a wafer kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from flowrt.backends.wse.kernels import rows
from flowrt.backends.wse.kernels.attention import Attention, CachedAttention
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.kernels.convolution import Conv, ConvTranspose
from flowrt.backends.wse.kernels.matmul import MatMul
from flowrt.backends.wse.kernels.windows import Pool
from flowrt.backends.wse.layout import Ints
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import BOOL
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.specs import Spec

# The elementwise operators that cores have kernels for, by what an element costs them.
SIMPLE = frozenset(
    {
        *("Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Sum", "Mean", "Sign", "Cast"),
        *("Floor", "Ceil", "Round", "Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Clip"),
        *("HardSigmoid", "HardSwish", "BatchNormalization", "Where", "Not", "And", "Or", "Xor"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
    }
)
FUNCTIONS = frozenset(
    {
        *("Div", "Reciprocal", "Sqrt", "Pow", "Exp", "Log", "Erf", "Sin", "Cos", "Tanh"),
        *("Sigmoid", "Gelu", "Swish", "Elu", "Selu", "Celu", "Mish", "Softplus", "Softsign"),
    }
)
ELEMENTWISE = SIMPLE | FUNCTIONS

_REDUCTIONS: dict[str, rows.Reduction] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceL2": "length",
}


def is_routed(node: Node) -> bool:
    """Whether it takes no cores, and only changes which cell a route delivers where."""
    return node.operator.moves_data or node.op == "Resize"


def has_operator(node: Node) -> bool:
    known = node.op in _KERNELS or is_routed(node) or node.op in ELEMENTWISE
    return known and not node.operator.custom


def operands(graph: Graph, node: Node) -> list[str]:
    """The inputs that travel to cores. The others are settings, such as a Reshape's target."""
    if node.op in ("Clip", *_REDUCTIONS) or (is_routed(node) and node.op != "Concat"):
        return [node.inputs[0]]
    if node.op == "Pow" and node.inputs[1] in graph.constants and not _shape(graph, node.inputs[1]):
        return [node.inputs[0]]
    return list(node.reads)


def kernel_for(graph: Graph, node: Node) -> Kernel:
    """For a node that computes, in a graph whose shapes are fixed and not empty."""
    result = _shape(graph, node.outputs[0])
    if node.op in ELEMENTWISE:
        return rows.Elementwise(result, _last_axes(result))
    return _KERNELS[node.op](node, [graph.spec(value) for value in node.reads], result)


def operand_shapes(graph: Graph, node: Node) -> list[Ints]:
    """The shapes of an elementwise node's operands, as they broadcast."""
    shapes = [_shape(graph, value) for value in operands(graph, node)]
    if node.op == "BatchNormalization":
        return [shapes[0], *_by_channel(node, shapes[0], shapes[1:])]
    return shapes


def _shape(graph: Graph, value: str) -> Ints:
    return graph.spec(value).static_shape or ()


def _shapes(specs: Sequence[Spec]) -> list[Ints]:
    return [spec.static_shape or () for spec in specs]


def _last_axes(shape: Ints) -> Ints:
    """An image's plane, or else the last axis: a bias then varies along rows or cells alone."""
    return tuple(range(2 if len(shape) > 3 else max(len(shape) - 1, 0), len(shape)))


def _by_channel(node: Node, x: Ints, shapes: Sequence[Ints]) -> tuple[Ints, ...]:
    if any(shape != x[1:2] for shape in shapes):
        raise InvalidArgument(
            f"{node}: its parameters must have one value for each of {x[1]} channels"
        )
    return tuple(shape + (1,) * (len(x) - 2) for shape in shapes)


def _matmul(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    a, b = _shapes(inputs)
    return MatMul(a, b)


def _gemm(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    a, b, *addend = _shapes(inputs)
    transposed = bool(node.attribute("transA")), bool(node.attribute("transB"))
    scales = float(node.attribute("alpha")), float(node.attribute("beta"))
    return MatMul(a, b, addend[0] if addend else None, *transposed, *scales)


def _conv(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    x, w, *bias = _shapes(inputs)
    window = Window.from_attributes(node.attributes, w[2:])
    return Conv(x, window, w[0], node.attribute("group"), bool(bias))


def _conv_transpose(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    x, w, *bias = _shapes(inputs)
    window = Window.from_attributes(node.attributes, w[2:])
    return ConvTranspose(x, window, result[1], node.attribute("group"), bool(bias), result[2:])


def _pool(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    window = Window.from_attributes(node.attributes)
    count_padding = bool(node.attributes.get("count_include_pad"))
    return Pool(_shapes(inputs)[0], window, node.op == "AveragePool", count_padding)


def _attention(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    q, k, v, *bias = _shapes(inputs)
    return Attention(q, k, v, bias[0] if bias else None, node.attribute("scale"))


def _standard_attention(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    q, k, v, *more = _shapes(inputs)
    if not (q[0] == k[0] and k[:2] == v[:2] and q[1] % k[1] == 0):
        raise InvalidArgument(f"{node}: the batches or heads of {q}, {k} and {v} do not match")
    scale = q[3] ** -0.5 if node.attribute("scale") is None else node.attribute("scale")
    if node.input(4):
        keys, values = more
        if keys != (*k[:2], keys[2], k[3]) or values != (*v[:2], keys[2], v[3]):
            raise InvalidArgument(f"{node}: the cache {keys}, {values} does not match {k}, {v}")
        return CachedAttention(q, keys, values, None, scale, hides=True, new=k[2])
    return Attention(
        *(q, k, v, more[0] if more else None),
        scale=scale,
        hides=True,
        boolean=inputs[-1].dtype == BOOL,
        causal=bool(node.attribute("is_causal")),
    )


def _softmax(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    axis = node.attribute("axis") % len(result)
    axes = (axis,) if node.operator.since >= 13 else tuple(range(axis, len(result)))
    return rows.Softmax(result, axes, node.op == "LogSoftmax")


def _layer_norm(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    axes = tuple(range(len(result))[node.attribute("axis") :])
    parameters, centred = tuple(_shapes(inputs[1:])), node.op == "LayerNormalization"
    return rows.Norm(result, axes, parameters, node.attribute("epsilon"), centred)


def _instance_norm(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    axes, parameters = tuple(range(2, len(result))), _by_channel(node, result, _shapes(inputs[1:]))
    return rows.Norm(result, axes, parameters, node.attribute("epsilon"), centred=True)


def _reduce(node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    shape = _shapes(inputs)[0]
    listed = inputs[1].constant if inputs[1:] else node.attributes.get("axes")
    chosen = () if listed is None else tuple(np.ravel(listed).tolist())
    if not chosen:
        chosen = () if node.attributes.get("noop_with_empty_axes") else tuple(range(len(shape)))
    axes = tuple(sorted({axis % len(shape) for axis in chosen}))
    return rows.Reduce(shape, axes, _REDUCTIONS[node.op], result)


def _global_pool(how: rows.Reduction, node: Node, inputs: Sequence[Spec], result: Ints) -> Kernel:
    return rows.Reduce(_shapes(inputs)[0], tuple(range(2, len(result))), how, result)


_KERNELS: dict[str, Callable[[Node, Sequence[Spec], Ints], Kernel]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "flowrt.Attention": _attention,
    "Attention": _standard_attention,
    "InstanceNormalization": _instance_norm,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
