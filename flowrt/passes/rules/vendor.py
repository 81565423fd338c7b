"""Turn the fused operators that ONNX Runtime's optimizer writes back into standard ones.

Back ends then need fast kernels only for those, and fuse them in their own way.
"""

from flowrt.graph import Graph, Node
from flowrt.passes.matching import is_float32
from flowrt.passes.proposal import Builder, Proposal, Replace, plus, rule
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.common.epilogues import parameter_names


def _microsoft(*names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names]


@rule(*_microsoft("BiasGelu", "FastGelu", "Gelu", "QuickGelu"))
def standardize_gelu(graph: Graph, node: Node) -> Proposal:
    x, name = node.inputs[0], node.operator.name
    if not is_float32(graph, x) or not _runs_along_last_axis(graph, node.input(1), x):
        return None
    new = Builder(graph, node)
    x = plus(new, x, node.input(1))
    if name == "QuickGelu":
        return new.replace([node], new.add("Swish", x, alpha=node.attribute("alpha")))
    approximate = "tanh" if name == "FastGelu" else "none"
    return new.replace([node], new.add("Gelu", x, approximate=approximate))


@rule("SimplifiedLayerNormalization")
def standardize_rms_norm(graph: Graph, node: Node) -> Proposal:
    new = Builder(graph, node)
    return _outputs(new, node, {0: new.add("RMSNormalization", *node.inputs, **node.attributes)})


@rule(*_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def standardize_skip_norm(graph: Graph, node: Node) -> Proposal:
    x, skip, gamma = node.inputs[:3]
    simplified = "Simplified" in node.op
    beta, bias = ("", node.input(3)) if simplified else (node.input(3), node.input(4))
    if not is_float32(graph, x) or not _runs_along_last_axis(graph, bias, x):
        return None
    new = Builder(graph, node)
    total = plus(new, plus(new, x, bias), skip)
    op = "RMSNormalization" if simplified else "LayerNormalization"
    y = new.add(op, total, gamma, beta, epsilon=node.attribute("epsilon"))
    return _outputs(new, node, {0: y, 3: total})


@rule(*_microsoft("FusedMatMul"))
def standardize_matmul(graph: Graph, node: Node) -> Proposal:
    if not is_float32(graph, node.inputs[0]):
        return None
    new, operands = Builder(graph, node), []
    for value, side in zip(node.inputs, "AB", strict=True):
        rank = graph.spec(value).rank or 0
        if rank < 2 or node.attribute(f"transBatch{side}"):
            return None
        perm = (*range(rank - 2), rank - 1, rank - 2)
        transposed = node.attribute(f"trans{side}")
        operands.append(new.add("Transpose", value, perm=perm) if transposed else value)
    product = new.add("MatMul", *operands)
    scaled = new.add("Mul", product, new.constant(node.attribute("alpha"), FLOAT32))
    return new.replace([node], scaled, main=product)


@rule(*_microsoft("FusedGemm"))
def standardize_gemm(graph: Graph, node: Node) -> Proposal:
    attributes = dict(node.attributes)
    activation = attributes.pop("activation", "")
    given = {
        name: attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")
    }
    names = parameter_names(activation)
    if names is None or any(given.get(name) is None for name in names):
        return None
    if not is_float32(graph, node.inputs[0]):
        return None
    new = Builder(graph, node)
    product = new.add("Gemm", *node.inputs, **attributes)
    y = new.add(activation, product, **{name: given[name] for name in names})
    return new.replace([node], y, main=product)


@rule(*_microsoft("FusedConv"))
def standardize_conv(graph: Graph, node: Node) -> Proposal:
    attributes = dict(node.attributes)
    activation, numbers = attributes.pop("activation", ""), attributes.pop("activation_params", ())
    names = parameter_names(activation) if activation else ()
    if names is None or len(numbers) < len(names) or not is_float32(graph, node.inputs[0]):
        return None
    new = Builder(graph, node)
    conv = new.add("Conv", *node.inputs[:3], **attributes)
    y = plus(new, conv, node.input(3))
    if activation == "Clip":
        y = new.add("Clip", y, *(new.constant(bound, FLOAT32) for bound in numbers[:2]))
    elif activation:
        y = new.add(activation, y, **dict(zip(names, numbers, strict=False)))
    return new.replace([node], y, main=conv)


def _runs_along_last_axis(graph: Graph, bias: str, x: str) -> bool:
    """True too if there is no bias. A wrong one is left for the kernel to refuse."""
    shape = graph.spec(x).shape
    return not bias or (shape is not None and graph.spec(bias).shape == shape[-1:])


def _outputs(new: Builder, node: Node, results: dict[int, str]) -> Replace:
    """Replace the outputs at these places. The driver keeps the node if another is used."""
    return new.replace([node], *(results.get(index, "") for index in range(len(node.outputs))))
