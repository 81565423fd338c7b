"""Rewrites that gather an integer product and its scaling into one node, or make such products."""

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import all_float32, is_op, producer
from flowrt.passes.rules.epilogues import LINEAR, QUANTIZED_LINEAR, column_count
from flowrt_kernels.dtypes import BYTE_TYPES
from flowrt_kernels.ops.internal.int8_linear import MOST_DEPTH

INT8_LINEAR = "flowrt.Int8Linear"
_QUANTIZE = "DynamicQuantizeLinear"

# In a smaller product, quantizing each row and scaling each sum cost about what bytes save.
_LEAST_DEPTH, _LEAST_COLUMNS, _LEAST_WEIGHTS = 64, 32, 128 * 128


def integer_product_misfit(
    graph: Graph, x: str, w: str, x_zero: str, w_zero: str, transposed: bool = False
) -> str | None:
    """Why the vector kernel cannot take these operands of MatMulInteger, if it cannot."""
    for codes, zero in ((x, x_zero), (w, w_zero)):
        dtype = graph.spec(codes).dtype
        if dtype is None or dtype not in BYTE_TYPES or (zero and graph.spec(zero).dtype != dtype):
            return "its codes are not known to be int8 or uint8, with zero points of their type"
    least_rank = 1 if is_packable(graph, w, w_zero) else 2
    if (graph.spec(x).rank or 0) < least_rank or (graph.spec(w).rank or 0) < 2:
        return "an operand is a vector, or its rank is not known at load"
    if x_zero and graph.spec(x_zero).shape not in ((), (1,)):
        return "its left side does not have one zero point"
    if w_zero and not _is_per_column(graph, w_zero, w, 0 if transposed else -1):
        return "its right side does not have one zero point, or one row of them"
    return None


def is_packable(graph: Graph, w: str, w_zero: str) -> bool:
    """Whether the right side can be packed once, at load."""
    weight, has_known_zero = graph.constants.get(w), not w_zero or w_zero in graph.constants
    return weight is not None and len(weight.shape) == 2 and weight.size > 0 and has_known_zero


def _is_per_column(graph: Graph, value: str, w: str, axis: int = -1) -> bool:
    return graph.spec(value).shape in ((), (1,), ((graph.spec(w).shape or (1,))[axis],))


@rule("Mul")
def make_quantized_linear(graph: Graph, mul: Node) -> Proposal:
    """`Cast(MatMulInteger(...)) * scale`, as ONNX Runtime's quantizer writes it."""
    for sums, scale in (mul.inputs, mul.inputs[::-1]):
        cast = producer(graph, sums, "Cast")
        product = producer(graph, cast.inputs[0], "MatMulInteger") if cast else None
        if cast is None or product is None or mul.attributes or not all_float32(graph, mul.inputs):
            continue
        x, w, x_zero, w_zero = map(product.input, range(4))
        fits = scale != sums and _is_per_column(graph, scale, w)
        if fits and not integer_product_misfit(graph, x, w, x_zero, w_zero):
            build = Builder(graph, product)
            fused = build.add(QUANTIZED_LINEAR, x, w, "", "", scale, x_zero, w_zero)
            return build.replace([product, cast, mul], fused)
    return None


@rule("com.microsoft.MatMulIntegerToFloat")
def open_integer_product(graph: Graph, node: Node) -> Proposal:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = map(node.input, range(7))
    if integer_product_misfit(graph, x, w, x_zero, w_zero):
        return None
    floats = [value for value in (x_scale, w_scale, bias) if value]
    if not all_float32(graph, floats) or not all(_is_per_column(graph, v, w) for v in floats):
        return None
    build = Builder(graph, node)
    scale = build.add("Mul", x_scale, w_scale)
    return build.replace([node], build.add(QUANTIZED_LINEAR, x, w, bias, "", scale, x_zero, w_zero))


@rule("com.microsoft.DynamicQuantizeMatMul")
def open_dynamic_product(graph: Graph, node: Node) -> Proposal:
    x, w, w_scale, w_zero, bias = map(node.input, range(5))
    if not all_float32(graph, [x, w_scale]):
        return None
    build = Builder(graph, node)
    earlier = (n.outputs for n in graph.consumers(x) if is_op(n, _QUANTIZE) and len(n.writes) == 3)
    codes, scale, zero = next(earlier, None) or build.add_many(_QUANTIZE, 3, x)
    inputs = codes, w, scale, w_scale, zero, w_zero, bias
    return build.replace([node], build.add("com.microsoft.MatMulIntegerToFloat", *inputs))


@rule(LINEAR)
def make_int8_linear(graph: Graph, node: Node) -> Proposal:
    """For `precision="int8"`."""
    size, columns = graph.constants[node.inputs[1]].size, column_count(graph, node)
    if size < _LEAST_WEIGHTS or columns < _LEAST_COLUMNS:
        return None
    if not _LEAST_DEPTH <= size // columns <= MOST_DEPTH:
        return None
    build = Builder(graph, node)
    return build.replace([node], build.add(INT8_LINEAR, *node.inputs, **node.attributes))
