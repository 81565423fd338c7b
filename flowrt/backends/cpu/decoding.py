"""Keep a decoder from being recorded whole for every token.

Each token brings a longer key-value cache, which is a new shape. Cached attention reads the length
as data, so its recording serves every token. Any other nodes that see the length get segments of
their own, so the rest keep their recordings. Those segments are alike from layer to layer, so one
recording serves them all. The mask is left to NumPy, which makes it in less time than recording
would take.
"""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from flowrt.backends.cpu.lowerings.formulas import FORMULA_OPS
from flowrt.backends.cpu.lowerings.registry import Lowered
from flowrt.graph import Graph, Node
from flowrt.passes.rules.cleanup import fingerprint
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.sizes import Symbol, symbols

_ATTENTION_OPS = "flowrt.Attention", "flowrt.GuardedAttention"


def growing_nodes(graph: Graph, lowered: Mapping[Node, Lowered]) -> set[Node]:
    """The nodes that must be recorded for each length of a cache.

    A cache is an input that a Concat extends into an output, or that a launch takes at any length.
    """
    given = {*graph.inputs, *graph.captures}
    concats = [node for node in map(graph.producer, graph.outputs) if node and node.op == "Concat"]
    concats = [node for node in concats if node.inputs[0] in given]
    exempt = {node: launch for node, launch in lowered.items() if launch.growing}
    added = [value for node in concats for value in node.inputs[1:]]
    steady = _symbols(graph, added + [launch.tensors[0] for launch in exempt.values()])
    lengths = _symbols(graph, [node.inputs[0] for node in concats])
    for launch in exempt.values():
        for index, axis in launch.growing.items():
            dims = graph.spec(launch.tensors[index]).shape or ()
            lengths.update(*map(symbols, dims[axis : axis + 1]))
    lengths -= steady
    if not lengths and not exempt:
        return set()
    # A mask is as long as the extended cache, which the model calls by a name of its own.
    masks = _symbols(graph, [v for v in given if graph.spec(v).dtype != FLOAT32])
    # Keys that attention takes as they are given are an encoder's, and keep their length.
    encoded = [n.inputs[1] for n in graph if n.op in _ATTENTION_OPS and n.inputs[1] in given]
    lengths |= masks - steady - _symbols(graph, encoded)
    seeing = {node for node in graph if lengths & _symbols(graph, node.reads + node.writes)}
    return seeing - exempt.keys()


def opening_nodes(graph: Graph, lowered: Mapping[Node, Lowered]) -> set[Node]:
    """The cheap nodes that come before any costly one. They make the masks and positions."""
    found: set[Node] = set()
    for node in graph.ordered():
        light = node not in lowered or lowered[node].free or node.op in FORMULA_OPS
        if light and found.issuperset(filter(None, map(graph.producer, node.reads))):
            found.add(node)
    return found


def _symbols(graph: Graph, values: Iterable[str]) -> set[Symbol]:
    return {s for value in values for dim in graph.spec(value).shape or () for s in symbols(dim)}


def signature(region: Graph, nodes: Sequence[Node], launched: Container[Node]) -> Hashable:
    """A key that is equal for segments that differ only in names, so they can share recordings."""
    values = ["", *region.inputs, *[value for node in nodes for value in node.writes]]
    numbers: dict[str, Hashable] = {value: number for number, value in enumerate(values)}
    numbers |= {value: weight.key for value, weight in region.constants.items()}

    def known(value: str) -> Hashable:
        spec = region.spec(value)
        content = None if spec.constant is None else spec.constant.tobytes()
        return spec.dtype, spec.rank, spec.static_shape, content

    def numbered(names: Sequence[str]) -> Hashable:
        return tuple(numbers[name] for name in names)

    steps = [
        (node.operator, fingerprint(node), numbered(node.inputs), numbered(node.outputs))
        for node in nodes
    ]
    launches = [node in launched for node in nodes]
    return *steps, *launches, *map(known, values[1:]), numbered(region.outputs)
