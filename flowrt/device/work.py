"""How much a node computes and moves: the basis of cost models and of GFLOP/s in profiles."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from flowrt.graph import Graph, Node
from flowrt_kernels import sizes
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec

# What a free size is taken to be when no feed says: one sample, of a typical length.
ASSUMED_BATCH = 1
ASSUMED_SIZE = 128

_NO_ARITHMETIC = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
        *("Slice", "Split", "Concat", "Gather", "Tile", "Pad", "Shape", "Size", "Sizes"),
        "Transfer",
    }
)


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int


def assume_sizes(graph: Graph) -> dict[str, int]:
    """A value for each free size of the graph's inputs."""
    assumed: dict[str, int] = {}
    for name in graph.inputs:
        for axis, dim in enumerate(graph.spec(name).shape or ()):
            if isinstance(dim, Size):
                assumed.setdefault(repr(dim), ASSUMED_SIZE if axis else ASSUMED_BATCH)
    return assumed


def with_sizes(spec: Spec, given: Mapping[str, int]) -> Spec:
    """The spec with these sizes put in. Sizes that depend on data stay symbolic."""
    if spec.shape is None:
        return spec
    return replace(spec, shape=tuple(size_with(dim, given) for dim in spec.shape))


def size_with(dim: Dim, given: Mapping[str, int]) -> Dim:
    """Guessed sizes may not broadcast, or may divide by zero. The size then stays symbolic."""
    try:
        return sizes.substitute(dim, given)
    except (ValueError, ZeroDivisionError):
        return dim


def byte_count(spec: Spec) -> int:
    """Exact if the shape is fixed, and an estimate otherwise."""
    return _elements(spec) * (4 if spec.dtype is None else spec.dtype.itemsize)


def node_work(graph: Graph, node: Node, given: Mapping[str, int]) -> Work:
    def specs(values: Sequence[str]) -> list[Spec]:
        return [with_sizes(graph.spec(value), given) for value in values]

    own = work(node, specs(node.inputs), specs(node.writes))
    inner = [node_work(body, n, given) for body in node.subgraphs.values() for n in body]
    return Work(own.flops + sum(w.flops for w in inner), own.bytes + sum(w.bytes for w in inner))


def work(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Work:
    """A multiply-add counts as two operations, and any other operator as one for each element."""
    name = node.operator.name
    written = sum(map(byte_count, outputs))
    if name in _NO_ARITHMETIC or not outputs or not inputs:
        return Work(0, 2 * written)
    try:
        flops = 2 * _MULTIPLY_ADDS[name](node, [_shape(spec) for spec in inputs], outputs[0])
    except LookupError:  # an elementwise operator, or ranks that are not known
        flops = max(_elements(inputs[0]), _elements(outputs[0]))
    return Work(flops, written + sum(map(byte_count, inputs)))


def estimate(dim: Dim) -> int:
    """The size, with a typical value for each free size that is left in it."""
    if isinstance(dim, int):
        return max(dim, 0)
    guesses = {symbol.text: ASSUMED_SIZE for symbol in sizes.symbols(dim)}
    guess = size_with(dim, guesses)
    return max(guess, 0) if isinstance(guess, int) else ASSUMED_SIZE


def _shape(spec: Spec) -> list[int]:
    return [estimate(dim) for dim in spec.shape or ()]


def _elements(spec: Spec) -> int:
    return 0 if spec.shape is None else math.prod(_shape(spec))


_Count = Callable[[Node, list[list[int]], Spec], int]


def _product(node: Node, shapes: list[list[int]], output: Spec) -> int:
    return _elements(output) * shapes[0][-2 if node.attributes.get("transA") else -1]


def _convolution(weights_at: int) -> _Count:
    return lambda node, shapes, output: _elements(output) * math.prod(shapes[weights_at][1:])


def _transposed_convolution(node: Node, shapes: list[list[int]], output: Spec) -> int:
    return math.prod(shapes[0]) * math.prod(shapes[1][1:])


def _attention(node: Node, shapes: list[list[int]], output: Spec) -> int:
    return (math.prod(shapes[0]) + _elements(output)) * shapes[1][-2]


def _recurrence(node: Node, shapes: list[list[int]], output: Spec) -> int:
    return math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))


_MULTIPLY_ADDS: dict[str, _Count] = {
    **dict.fromkeys(("MatMul", "Gemm", "Linear", "FusedMatMul", "FusedGemm", "QGemm"), _product),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul", "MatMulNBits"), _product),
    **dict.fromkeys(("Conv", "FusedConv", "ConvInteger"), _convolution(1)),
    "QLinearConv": _convolution(3),
    "ConvTranspose": _transposed_convolution,
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrence),
}
