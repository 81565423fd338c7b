"""Turn any chain of elementwise nodes from one tensor of bytes to another into a table."""

from dataclasses import replace

import numpy as np

from flowrt.backends.cpu.rewrites.qdq.groups import QUANTIZE, with_sources
from flowrt.errors import FlowrtError
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import bind_node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import is_op, keyed_by_content
from flowrt_kernels.dtypes import BYTE_TYPES, Array, DType
from flowrt_kernels.ops.internal.tables import every_code

LOOKUP = "flowrt.Lookup"
_QLINEAR = [f"com.microsoft.QLinear{name}" for name in ("Add", "Mul")]
# The longest spelling of an activation, with a Q and a DQ after each of its nodes, is shorter.
_MOST_NODES = 32


@rule(*QUANTIZE, *_QLINEAR, LOOKUP)
def tabulate(graph: Graph, node: Node) -> Proposal:
    """The NumPy kernels fill in the table, so it gives the bytes that they would."""
    dtype = graph.spec(node.outputs[0]).dtype
    found = _chain(graph, node) if dtype is not None and dtype in BYTE_TYPES else None
    if found is None:
        return None
    x, chain = found
    source = np.dtype(graph.spec(x).dtype)
    if _may_add_axes(graph, chain, x) or (table := _evaluate(graph, chain, x, source)) is None:
        return None
    build = Builder(graph, node)
    y = look_up(build, x, source, table)
    if chain == [node] and node.op == LOOKUP and y != x:
        return None
    return build.replace(with_sources(graph, [node], chain[:-1]), y)


@rule("com.microsoft.QLinearLeakyRelu", "com.microsoft.QLinearSigmoid")
def tabulate_activation(graph: Graph, node: Node) -> Proposal:
    """The vector form of these operators, for a model that is otherwise run as it is written."""
    dtype, parameters = graph.spec(node.inputs[0]).dtype, map(graph.spec, node.reads[1:])
    if dtype is None or dtype not in BYTE_TYPES or any(p.constant is None for p in parameters):
        return None
    if (table := _evaluate(graph, [node], node.inputs[0], dtype)) is None:
        return None
    build = Builder(graph, node)
    return build.replace([node], look_up(build, node.inputs[0], dtype, table))


tabulate_clip = replace(tabulate, name="tabulate_clip", roots=frozenset(["Clip"]))


def look_up(build: Builder, x: str, dtype: DType, table: Array) -> str:
    """The entries for `x`, which is of this type. A table that changes nothing needs no node."""
    if table.dtype == dtype and np.array_equal(table, every_code(dtype)):
        return x
    return build.add(LOOKUP, x, build.constant(keyed_by_content(table)))


def _chain(graph: Graph, last: Node) -> tuple[str, list[Node]] | None:
    """The one tensor of bytes that `last` depends on, and the nodes from there, in order."""
    chain: dict[Node, None] = {}
    sources: set[str] = set()

    def visit(node: Node | None, depth: int) -> bool:
        if node is None or depth + len(chain) > _MOST_NODES or not _is_elementwise(node):
            return False
        for value in node.reads[:1] if node.op == LOOKUP else node.reads:
            spec, before = graph.spec(value), graph.producer(value)
            if spec.constant is not None:
                if spec.constant.size != 1:
                    return False
            elif spec.dtype in BYTE_TYPES and not is_op(before, LOOKUP):
                sources.add(value)
            elif before not in chain and not visit(before, depth + 1):
                return False
        chain[node] = None
        return len(sources) <= 1

    return (sources.pop(), [*chain]) if visit(last, 0) and sources else None


def _is_elementwise(node: Node) -> bool:
    known = node.operator.kind == "elementwise" or node.op in _QLINEAR
    return known and is_op(node, node.op) and node.pure and len(node.outputs) == 1


def _may_add_axes(graph: Graph, chain: list[Node], x: str) -> bool:
    """A constant of one element still broadcasts `x`, if it has more axes."""
    ranks = [graph.spec(value).rank or 0 for n in chain if n.op != LOOKUP for value in n.reads]
    return max(ranks, default=0) > (graph.spec(x).rank or 0)


def _evaluate(graph: Graph, chain: list[Node], x: str, dtype: DType) -> Array | None:
    """None if a node fails, which it does again, with its message, when it runs."""
    values: dict[str, Array | None] = {"": None, x: every_code(dtype)}
    for node in chain:
        for value in set(node.reads) - values.keys():
            weight = graph.constants.get(value)
            constant = weight.read() if weight else np.asarray(graph.spec(value).constant)
            values[value] = constant.reshape(()) if constant.size == 1 else constant
        try:
            with np.errstate(all="ignore"):
                (values[node.outputs[0]],) = bind_node(node, list)([*map(values.get, node.inputs)])
        except FlowrtError:
            return None
    table = values[chain[-1].outputs[0]]
    return table if table is not None and table.shape == (256,) else None
