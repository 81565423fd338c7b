"""Read the two ends of a QDQ group: the codes that go in, and how the result is quantized."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder
from flowrt.passes.matching import all_float32, is_op, keyed_by_content, producer
from flowrt.passes.rules.epilogues import sole_source
from flowrt.passes.rules.quantized_weights import DEQUANTIZE
from flowrt_kernels.dtypes import BYTE_TYPES, FLOAT32, Array, DType
from flowrt_kernels.ops.quantization.quantize import UINT8, dequantize_linear, encode

QUANTIZE = "QuantizeLinear", "com.microsoft.QuantizeLinear"


class Scaling(NamedTuple):
    """A float32 scale, and a zero point of the codes' type: scalars, or one for each channel."""

    scale: Array
    zero: Array

    def inputs(self, build: Builder) -> list[str]:
        return [build.constant(keyed_by_content(array)) for array in self]

    def encode(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return encode(values / self.scale, self.zero, self.zero.dtype)

    def decode(self, codes: Array) -> Array:
        with np.errstate(all="ignore"):
            return dequantize_linear(codes, self.scale, self.zero)


class Codes(NamedTuple):
    """The bytes that a float32 value is dequantized from."""

    source: str | Weight
    scaling: Scaling

    def value(self, build: Builder) -> str:
        return self.source if isinstance(self.source, str) else build.constant(self.source)

    def inputs(self, build: Builder) -> list[str]:
        """The codes, their scale and their zero point, as the QLinear operators take them."""
        return [self.value(build), *self.scaling.inputs(build)]


def scaling_of(graph: Graph, node: Node) -> Scaling | None:
    """That of a Q or DQ between float32 and bytes, if it is one positive constant."""
    ends = node.inputs[0], node.outputs[0]
    floats, codes = ends if node.op in QUANTIZE else ends[::-1]
    if (dtype := graph.spec(codes).dtype) is None or not all_float32(graph, [floats]):
        return None
    if node.attributes.get("block_size") or node.attributes.get("precision", 0) not in (0, 1):
        return None
    found = constant_scaling(graph, node.inputs[1], node.input(2), dtype)
    return found if found and found.zero.dtype == dtype and 0 < found.scale < np.inf else None


def constant_scaling(graph: Graph, scale: str, zero: str, dtype: DType = UINT8) -> Scaling | None:
    """The two values, if each is one constant. Without a zero point, the codes are of `dtype`."""
    factor = graph.spec(scale).constant
    point = graph.spec(zero).constant if zero else np.zeros((), dtype)
    if factor is None or point is None or factor.dtype != FLOAT32 or point.dtype not in BYTE_TYPES:
        return None
    single = {factor.shape, point.shape} <= {(), (1,)}
    return Scaling(factor.reshape(()), point.reshape(())) if single else None


def codes_of(graph: Graph, value: str, axis: int | None = None) -> Codes | None:
    """The codes behind a float value. A weight may have a scale for each index of `axis`."""
    if node := producer(graph, value, *DEQUANTIZE):
        scaling = scaling_of(graph, node)
        return scaling and Codes(node.inputs[0], scaling)
    form = graph.constants[value].quantized if value in graph.constants else None
    if form is None or form.codes.dtype not in BYTE_TYPES or form.block_size:
        return None
    if form.axis not in (None, axis) or not np.isfinite(scale := form.scale.read()).all():
        return None
    return Codes(form.codes, Scaling(scale, form.zero.read()))


class Group(NamedTuple):
    """A float `node` that only `quantize` reads, with the codes of its first input."""

    node: Node
    quantize: Node
    x: Codes
    y: Scaling


def group_before(graph: Graph, quantize: Node, *ops: str) -> Group | None:
    node = sole_source(graph, quantize.inputs[0], quantize)
    if node is None or not is_op(node, *ops):
        return None
    x, y = codes_of(graph, node.inputs[0]), scaling_of(graph, quantize)
    return Group(node, quantize, x, y) if x and y else None


def with_sources(graph: Graph, nodes: Sequence[Node], sources: Iterable[Node] = ()) -> list[Node]:
    """The nodes, after those of their DQs and `sources` that nothing else reads.

    `sources` come in topological order. Those that other nodes share stay in the graph.
    """
    before = [producer(graph, value, *DEQUANTIZE) for node in nodes for value in node.reads]
    taken = dict.fromkeys(reversed(nodes))
    for source in reversed([*filter(None, before), *sources]):
        value = source.outputs[0]
        if value not in graph.outputs and all(n in taken for n in graph.consumers(value)):
            taken[source] = None
    return [*reversed(taken)]
