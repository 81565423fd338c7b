"""How much a node computes and moves: the basis of cost models and of GFLOP/s in profiles."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from flowrt.graph import Graph, Node
from flowrt_kernels import sizes
from flowrt_kernels.registry import Shapes
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec

# What a free size is taken to be when no feed says: one sample, of a typical length.
ASSUMED_BATCH = 1
ASSUMED_SIZE = 128


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.bytes + other.bytes)


def busy_seconds(work: Work, flops_per_second: float, bytes_per_second: float) -> float:
    """Arithmetic and memory traffic overlap, so the slower sets the time."""
    return max(work.flops / flops_per_second, work.bytes / bytes_per_second)


def sizes_in(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The value that these shapes of inputs give to each free size."""
    return {
        repr(dim): size
        for name, shape in shapes.items()
        for dim, size in zip(graph.spec(name).shape or (), shape, strict=False)
        if isinstance(dim, Size)
    }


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
    if spec.shape is None or Size not in map(type, spec.shape):
        return spec
    shape = tuple([size_with(dim, given) for dim in spec.shape])
    return Spec(spec.dtype, shape, spec.content, spec.kind, spec.element, spec.key)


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
    inputs = [with_sizes(graph.spec(value), given) for value in node.inputs]
    own = work(node, inputs, [with_sizes(graph.spec(value), given) for value in node.writes])
    return own + subgraph_work(node, given) if node.subgraphs else own


def subgraph_work(node: Node, given: Mapping[str, int]) -> Work:
    """One pass through the node's subgraphs. Shapes do not say which run, or how often."""
    inner = (node_work(body, each, given) for body in node.subgraphs.values() for each in body)
    return sum(inner, Work(0, 0))


def work(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Work:
    """By the operator's own rule, or else one operation for each element."""
    operator = node.operator
    written = sum(map(byte_count, outputs))
    if operator.moves_data or operator.kind in ("shape", "fill") or not outputs or not inputs:
        return Work(0, 2 * written)
    if node.subgraphs:  # Its arithmetic is that of the nodes inside.
        return Work(0, written + sum(map(byte_count, inputs)))
    flops = max(_elements(inputs[0]), _elements(outputs[0]))
    if operator.flops:
        # A rank may be unknown, and guessed sizes may not fit together.
        with suppress(LookupError, ValueError, ZeroDivisionError):
            flops = operator.flops(
                Shapes([*map(_shape, inputs)], _shape(outputs[0]), node.attributes)
            )
    return Work(flops, written + sum(map(byte_count, inputs)))


def estimate(dim: Dim) -> int:
    """The size, with a typical value for each free size that is left in it."""
    if isinstance(dim, int):
        return max(dim, 0)
    guesses = {symbol.text: ASSUMED_SIZE for symbol in sizes.symbols(dim)}
    guess = size_with(dim, guesses)
    return max(guess, 0) if isinstance(guess, int) else ASSUMED_SIZE


def _shape(spec: Spec) -> tuple[int, ...]:
    return tuple(map(estimate, spec.shape or ()))


def _elements(spec: Spec) -> int:
    return 0 if spec.shape is None else _product(spec.shape)


@lru_cache(maxsize=4096)
def _product(shape: tuple[Dim, ...]) -> int:
    """A model's layers repeat a few shapes."""
    return math.prod(map(estimate, shape))
