"""Edit a model that loads into the form that ONNX's checker and other tools expect."""

from collections.abc import Iterator

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from flowrt.formats.onnx.declarations import domain_name
from flowrt.formats.onnx.protos import all_graphs, subgraphs
from flowrt.graph.lazy_networkx import nx

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def normalize(model: ModelProto) -> None:
    """Fix what only runtimes tolerate: unsorted nodes, unnamed graphs, repeated initializers."""
    # Inner graphs go first, since sorting a graph's nodes may copy their subgraphs.
    for graph in reversed(all_graphs(model)):
        graph.name = graph.name or "graph"
        _drop_repeated_initializers(graph)
        if model.ir_version >= _FIRST_IR_WITH_PLAIN_INITIALIZERS:
            _constants_to_initializers(graph)
        _sort_nodes(graph)
    for function in model.functions:
        _sort_nodes(function)


def _drop_repeated_initializers(graph: GraphProto) -> None:
    seen = {""}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in seen:
            del graph.initializer[index]
        else:
            seen.add(tensor.name)


def _constants_to_initializers(graph: GraphProto) -> None:
    """Quantizers look for weights only among the initializers."""
    outputs = {value.name for value in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        is_constant = node.op_type == "Constant" and not domain_name(node.domain)
        if is_constant and node.attribute[0].HasField("t") and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _sort_nodes(body: GraphProto | FunctionProto) -> None:
    nodes = list(body.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    edges = [
        (producers[name], index)
        for index, node in enumerate(nodes)
        for name in _reads(node)
        if name in producers
    ]
    if all(producer < reader for producer, reader in edges):
        return
    dag = nx.DiGraph(edges)
    dag.add_nodes_from(range(len(nodes)))
    # Loading does not check a function that nothing calls.
    if nx.is_directed_acyclic_graph(dag):
        body.node.extend([nodes[index] for index in nx.lexicographical_topological_sort(dag)])
        del body.node[: len(nodes)]


def _reads(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and the outer values that its subgraphs read."""
    yield from node.input
    for graph in subgraphs(node.attribute):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        read += [value.name for value in graph.output]
        yield from (name for name in read if name not in own)
