"""Prove that a graph treats the rows of a batch separately, so that the batch may be split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowrt.graph import Graph
from flowrt.partition.batching.flow import RowFlow
from flowrt.partition.batching.info import UNBATCHED, Batched, BatchInfo, NotSeparateError
from flowrt_kernels.sizes import Shape, Size

# Each candidate for the batch size costs a walk over the graph.
_MAX_CANDIDATES = 6


@dataclass(frozen=True)
class SeparateRows:
    """A proof that the batch can be split into non-empty shards.

    The shards' results, concatenated along `outputs`, equal the whole batch's. The inputs may use
    different names for the batch size, so this holds only for feeds in which all of `inputs` are
    equally long.
    """

    size: str
    """The name of the batch size, or "" if it is fixed."""
    inputs: Mapping[str, int]
    """The batch axis of each input that has one. The others are passed whole."""
    outputs: Sequence[int]
    """The batch axis of each output. A sequence, as from ZipMap, has an item for each row."""


@dataclass(frozen=True)
class Interaction:
    """A failed proof: the rows of the batch may interact."""

    reason: str


def separate_rows(graph: Graph, *, fixed: bool = False) -> SeparateRows | Interaction:
    """Find a free size of an inferred graph's inputs along which rows are separate.

    With `fixed`, the batch is the first input's leading axis if that has a fixed length. Such a
    batch cannot be split. What is proven is that no row's results depend on another row's
    inputs, so that a short batch may be padded.
    """
    shapes = {name: _tensor_shape(graph, name) for name in graph.inputs}
    first = next((shape[0] for shape in shapes.values() if shape), None)
    if fixed and isinstance(first, int):
        return _prove_fixed(graph, shapes, first)
    failures = []
    for names in _candidates(list(shapes.values()))[:_MAX_CANDIDATES]:
        result = _prove_free(graph, shapes, names)
        if isinstance(result, SeparateRows):
            return result
        failures.append(result)
    return failures[0] if failures else Interaction("no input has a free size")


def _tensor_shape(graph: Graph, value: str) -> Shape:
    spec = graph.spec(value)
    return spec.shape or () if spec.kind == "tensor" else ()


def _candidates(shapes: Sequence[Shape]) -> list[tuple[Size, ...]]:
    """Candidates for the batch size, likeliest first. Sizes in one tuple are assumed equal."""
    free = [[dim for dim in shape if isinstance(dim, Size)] for shape in shapes]
    first_of_each = tuple(dict.fromkeys(dims[0] for dims in free if dims))
    placed = [(axis, dim) for shape in shapes for axis, dim in enumerate(shape)]
    alone = [(dim,) for _, dim in sorted(placed, key=lambda p: p[0]) if isinstance(dim, Size)]
    return list(dict.fromkeys([first_of_each, *alone])) if alone else []


def _prove_free(
    graph: Graph, shapes: Mapping[str, Shape], names: Sequence[Size]
) -> SeparateRows | Interaction:
    batch, inputs = names[0], {}
    for name, shape in shapes.items():
        axes = [axis for axis, dim in enumerate(shape) if dim in names]
        if len(axes) > 1:
            return Interaction(f"input {name!r} has the batch size on {len(axes)} axes")
        if axes:
            inputs[name] = axes[0]
    aliases = {repr(other): batch for other in names[1:]}
    return _prove(RowFlow(graph, batch, aliases), repr(batch), inputs)


def _prove_fixed(
    graph: Graph, shapes: Mapping[str, Shape], batch: int
) -> SeparateRows | Interaction:
    inputs = {name: 0 for name, shape in shapes.items() if shape[:1] == (batch,)}
    if batch > 1:
        return _prove(RowFlow(graph, batch, {}), "", inputs)
    # A batch of one has no rows to mix, so only the outputs' leading axis needs checking.
    for value in graph.outputs:
        if _tensor_shape(graph, value)[:1] != (1,):
            return Interaction(f"output {value!r} is not known to begin with a batch of one")
    return SeparateRows("", inputs, (0,) * len(graph.outputs))


def _prove(flow: RowFlow, size: str, inputs: Mapping[str, int]) -> SeparateRows | Interaction:
    graph = flow.graph
    sources = [Batched(inputs[name]) if name in inputs else UNBATCHED for name in graph.inputs]
    try:
        infos = zip(graph.outputs, flow.follow(sources), strict=True)
        return SeparateRows(
            size, inputs, tuple(_output_axis(flow, value, info) for value, info in infos)
        )
    except NotSeparateError as error:
        return Interaction(str(error))


def _output_axis(flow: RowFlow, value: str, info: BatchInfo) -> int:
    if not isinstance(info, Batched):
        raise NotSeparateError(f"output {value!r} has no batch axis")
    if info.numbers:
        raise NotSeparateError(f"output {value!r} holds each row's place in the batch")
    if flow.length(value, info.axis) != flow.batch:
        raise NotSeparateError(f"output {value!r} has other axes merged into its batch axis")
    return info.axis
