"""Rewrites that gather an integer product and the scaling after it into one node."""

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import all_float32, producer
from flowrt.passes.rules.epilogues import QUANTIZED_LINEAR
from flowrt_kernels.simd.kernels.products.integer_gemm import BYTE_TYPES


def has_constant_codes(graph: Graph, x: str, w: str, x_zero: str, w_zero: str) -> bool:
    """Whether these are bytes with one zero point, and a constant matrix of bytes with its own."""
    weight, dtype = graph.constants.get(w), graph.spec(x).dtype
    if weight is None or len(weight.shape) != 2 or not weight.size or not graph.spec(x).rank:
        return False
    if dtype is None or dtype not in BYTE_TYPES or weight.dtype not in BYTE_TYPES:
        return False
    if x_zero and (graph.spec(x_zero).dtype != dtype or graph.spec(x_zero).shape not in ((), (1,))):
        return False
    if not w_zero:
        return True
    zero = graph.constants.get(w_zero)
    return zero is not None and zero.dtype == weight.dtype and _is_per_column(graph, w_zero, w)


def _is_per_column(graph: Graph, value: str, w: str) -> bool:
    return graph.spec(value).shape in ((), (1,), graph.constants[w].shape[1:])


@rule("Mul")
def make_quantized_linear(graph: Graph, mul: Node) -> Proposal:
    """`Cast(MatMulInteger(...)) * scale`, as ONNX Runtime's quantizer writes it."""
    for sums, scale in (mul.inputs, mul.inputs[::-1]):
        cast = producer(graph, sums, "Cast")
        product = producer(graph, cast.inputs[0], "MatMulInteger") if cast else None
        if cast is None or product is None or mul.attributes or not all_float32(graph, mul.inputs):
            continue
        x, w, *zeros = map(product.input, range(4))
        if (
            scale != sums
            and has_constant_codes(graph, x, w, *zeros)
            and _is_per_column(graph, scale, w)
        ):
            build = Builder(graph, product)
            fused = build.add(QUANTIZED_LINEAR, x, w, "", "", scale, *zeros)
            return build.replace([product, cast, mul], fused)
    return None


@rule("com.microsoft.MatMulIntegerToFloat")
def open_integer_product(graph: Graph, node: Node) -> Proposal:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = map(node.input, range(7))
    if not has_constant_codes(graph, x, w, x_zero, w_zero):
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
    codes, scale, zero = build.add_many("DynamicQuantizeLinear", 3, x)
    inputs = codes, w, scale, w_scale, zero, w_zero, bias
    return build.replace([node], build.add("com.microsoft.MatMulIntegerToFloat", *inputs))
