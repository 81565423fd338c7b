"""Walk the graphs and tensors of an ONNX model, and get a tensor's bytes as a file holds them."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from flowrt_kernels.dtypes import Array


def subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(model: ModelProto) -> list[GraphProto]:
    """The main graph, and every subgraph in it or in the model's functions."""
    found = [model.graph, *subgraphs(_function_attributes(model))]
    for graph in found:
        found += subgraphs(_attributes(graph.node))
    return found


def all_initializers(model: ModelProto) -> list[TensorProto]:
    return [tensor for graph in all_graphs(model) for tensor in graph.initializer]


def other_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The tensors in attributes, and the parts of sparse tensors."""
    graphs = all_graphs(model)
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    nodes = (node for graph in graphs for node in graph.node)
    for attribute in [*_attributes(nodes), *_function_attributes(model)]:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        yield from attribute.tensors
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield tensor.values
        if tensor.HasField("indices"):
            yield tensor.indices


def raw_data(array: Array) -> memoryview:
    if array.itemsize == 1 and array.dtype.kind not in "biu":
        # ONNX packs several elements of some of these types into a byte.
        return memoryview(numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _attributes(nodes: Iterable[NodeProto]) -> Iterator[AttributeProto]:
    for node in nodes:
        yield from node.attribute


def _function_attributes(model: ModelProto) -> Iterator[AttributeProto]:
    for function in model.functions:
        yield from function.attribute_proto
        yield from _attributes(function.node)
