"""Replace the nodes that compute with shapes by what inference knows of their results."""

import math
from collections.abc import Iterable, Sequence

from flowrt.graph import Graph, Node
from flowrt.passes.matching import producer
from flowrt.passes.proposal import Builder, Declined, Proposal, Propose, indexed_rule, rule
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import INT64, to_code
from flowrt_kernels.sizes import Shape, Size
from flowrt_kernels.specs import Spec

_Places = dict[Size, tuple[str, int]]


class SizeSources:
    """Finds values from whose shapes a size can be read at run time.

    The graph's inputs come first: reading them waits for nothing and keeps no buffer alive.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inputs = self._axes(graph.inputs + graph.captures)

    def tensor(self, new: Builder, like: Spec, dims: Shape, near: Sequence[str]) -> str | None:
        """Add a node that gives `dims`, from the shapes of the graph's inputs or else of `near`."""
        return self._tensor(new, like, dims, {}) or self._tensor(new, like, dims, self._axes(near))

    def _tensor(self, new: Builder, like: Spec, dims: Shape, others: _Places) -> str | None:
        sources: dict[str, int] = {}

        def locate(size: Size) -> tuple[int, int] | None:
            place = self._inputs.get(size) or others.get(size)
            return place and (sources.setdefault(place[0], len(sources)), place[1])

        formulas = tuple(sizes.formula(dim, locate) for dim in dims)
        if None in formulas or like.dtype is None:
            return None
        to = to_code(like.dtype)
        return new.add("flowrt.Sizes", *sources, formulas=formulas, shape=like.shape, to=to)

    def reshape(self, new: Builder, x: str, given: Shape, wanted: Shape) -> str | None:
        """Add what turns `x` from the shape `given` to `wanted`, which has as many elements."""
        if given == wanted:
            return x
        if (target := constant_target(given, wanted)) is not None:
            return new.add("Reshape", x, new.ints(target))
        computed = self.tensor(new, Spec(INT64, (len(wanted),)), wanted, [x])
        return computed and new.add("Reshape", x, computed, allowzero=1)

    def _axes(self, values: Iterable[str]) -> _Places:
        places: _Places = {}
        for value in values:
            spec = self._graph.spec(value)
            for axis, dim in enumerate(spec.shape or () if spec.kind == "tensor" else ()):
                if isinstance(dim, Size):
                    places.setdefault(dim, (value, axis))
        return places


def constant_target(given: Shape, wanted: Shape) -> list[int] | None:
    """A target for Reshape, with 0 to copy a size and -1 for what is left, if there is one."""
    target = [
        dim if isinstance(dim, int) and dim > 0 else 0 if given[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(wanted)
    ]
    if -1 not in target:
        return target
    # -1 is determined only if the other axes are not empty.
    others = [dim for dim, entry in zip(wanted, target, strict=True) if entry != -1]
    return target if target.count(-1) == 1 and all(sizes.least(d) >= 1 for d in others) else None


@rule("Reshape")
def fix_reshape_target(graph: Graph, node: Node) -> Proposal:
    x, computed = node.inputs[0], graph.spec(node.input(1))
    given, wanted = graph.spec(x).shape, graph.spec(node.outputs[0]).shape
    if computed.constant is not None or computed.dims is None or given is None or wanted is None:
        return None
    target = constant_target(given, wanted)
    if target is None:
        return None
    # Introducing a -1 would hide the error of a target that does not fit.
    is_new = -1 in target and computed.dims[target.index(-1)] != -1
    if is_new and math.prod(given) != math.prod(wanted):
        return Declined("the target may not fit the input")
    new = Builder(graph, node)
    return new.replace([node], new.add("Reshape", x, new.ints(target)))


@indexed_rule()
def collapse_size_arithmetic(graph: Graph) -> Propose:
    """A small tensor of symbolic sizes comes from one node, however the model computes it."""
    sources = SizeSources(graph)

    def propose(node: Node) -> Proposal:
        specs = [graph.spec(value) for value in node.outputs]
        if node.op == "flowrt.Sizes" or not all(map(_holds_sizes, specs)):
            return None
        near: list[str] = []
        for value in node.reads:
            earlier = producer(graph, value, "flowrt.Sizes", "Shape")
            near += earlier.inputs if earlier else [value]
        new = Builder(graph, node)
        results = [sources.tensor(new, spec, spec.dims or (), near) for spec in specs]
        if None in results:
            return Declined("no value at hand has one of its sizes")
        return new.replace([node], *filter(None, results))

    return propose


def _holds_sizes(spec: Spec) -> bool:
    symbolic = spec.content is not None and spec.constant is None and spec.kind == "tensor"
    return symbolic and spec.dtype is not None and spec.dtype.kind == "i"
