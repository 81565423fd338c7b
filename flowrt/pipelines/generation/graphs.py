"""Specialize an exported decoder for generation: one branch, and the last position's logits."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import Builder, prune, simplify
from flowrt.pipelines.generation import names
from flowrt_kernels import sizes
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec

BATCH = sizes.symbol("batch_size", least=1)
NEW = sizes.symbol("sequence_length", least=1)
PAST = sizes.symbol("past_sequence_length", least=0)
_SOURCE = sizes.symbol("encoder_sequence_length", least=1)

FIXED_INPUTS = (names.USE_CACHE, "num_logits_to_keep", "logits_to_keep")


def renamed(model: Model, new_names: Mapping[str, str]) -> Model:
    """With these of its inputs and outputs renamed."""
    graph = model.graph.copy()
    for old in model.inputs:
        if new_names.get(old, old) != old:
            graph.redirect(old, new_names[old])
    graph.inputs = [new_names.get(name, name) for name in graph.inputs]
    inputs, outputs = (
        {new_names.get(name, name): spec for name, spec in declared.items()}
        for declared in (model.inputs, model.outputs)
    )
    return replace(model, graph=graph, inputs=inputs, outputs=outputs)


def simplified(
    model: Model, outputs: list[str], *, use_cache: bool, new: Dim, disabled: frozenset[str]
) -> Model:
    """The model with only these outputs, for runs that add `new` tokens."""
    graph = specialize(model, Variant(outputs=tuple(outputs)))
    for name in [name for name in graph.inputs if name in FIXED_INPUTS]:
        spec = graph.specs.pop(name)
        value = use_cache if name == names.USE_CACHE else 1
        graph.constants[name] = Weight.of(np.full([1] * (spec.rank or 0), value, spec.dtype))
        graph.inputs.remove(name)
    for name in graph.inputs:
        graph.specs[name] = _with_known_sizes(name, graph.specs[name], new, PAST * use_cache)
    prune(graph)
    infer_graph(graph)
    simplify(graph, disabled)
    if names.LOGITS in outputs:
        _keep_last_position(graph, outputs.index(names.LOGITS))
    return as_model(model, graph, outputs)


def as_model(original: Model, graph: Graph, outputs: list[str]) -> Model:
    """An inferred graph as a model, without the inputs that it no longer reads."""
    prune(graph)
    graph.inputs = [name for name in graph.inputs if graph.is_used(name)]
    inputs = {name: graph.spec(name) for name in graph.inputs}
    results = {n: Spec(graph.spec(v).dtype) for n, v in zip(outputs, graph.outputs, strict=True)}
    return Model(graph, inputs, results, metadata=original.metadata)


def token_axis(spec: Spec) -> int | None:
    """Where a past's tokens lie: its first free axis after the batch."""
    return next((i for i, d in enumerate(spec.shape or ()) if i and isinstance(d, Size)), None)


def _with_known_sizes(name: str, spec: Spec, new: Dim, past: Dim) -> Spec:
    """Exporters name sizes as they like. Rewrites match more when they know how those relate."""
    known: dict[int, Dim] = {0: BATCH}
    if name in (names.INPUT_IDS, names.POSITIONS):
        known[1] = new
    elif name == names.CACHE_POSITION:
        known[0] = new
    elif name == names.MASK:
        known[1] = past + new
    elif name in (names.ENCODED, names.ENCODER_MASK):
        known[1] = _SOURCE
    elif (axis := token_axis(spec)) is not None:
        known[axis] = _SOURCE if names.is_cross(name) else PAST
    if spec.shape is None:
        return spec
    shape = [
        known.get(i, dim) if isinstance(dim, Size) else dim for i, dim in enumerate(spec.shape)
    ]
    return replace(spec, shape=tuple(shape))


def _keep_last_position(graph: Graph, output: int) -> None:
    """Slice off the last token as early as the nodes before the logits treat tokens separately."""
    logits = graph.outputs[output]
    shape = graph.spec(logits).shape or ()
    if len(shape) != 3 or shape[1] == 1:
        return
    tail = _tail(graph, logits)
    shortened = {node.writes[0] for node in tail}
    for node, axes in tail.items():
        new, inputs = Builder(graph, node), list(node.inputs)
        for index, axis in axes.items():
            if inputs[index] not in shortened:
                bounds = map(new.ints, ([-1], [sizes.MAX_SIZE], [axis]))
                inputs[index] = new.add("Slice", inputs[index], *bounds)
        graph.remove(node)
        add_nodes(graph, new, node.position)
        graph.add(replace(node, inputs=tuple(inputs)))
    infer_graph(graph)


def add_nodes(graph: Graph, new: Builder, position: int) -> None:
    graph.constants |= new.constants
    for node in new.nodes:
        graph.add(replace(node, position=position))


def _tail(graph: Graph, logits: str) -> dict[Node, dict[int, int]]:
    """The nodes of which only the last token is needed, with the token axes of their inputs."""
    tail: dict[Node, dict[int, int]] = {}
    for node in reversed(graph.ordered()):
        value = node.writes[0]
        wanted: set[int | None] = {1 if v == logits else None for v in graph.outputs if v == value}
        for reader in graph.consumers(value):
            uses = [i for i, v in enumerate(reader.inputs) if v == value]
            wanted.update(map(tail[reader].get, uses) if reader in tail else [None])
        axis = wanted.pop() if len(wanted) == len(node.writes) == 1 else None
        if axis is not None and (axes := _token_inputs(graph, node, axis)):
            tail[node] = axes
    return tail


def _token_inputs(graph: Graph, node: Node, axis: int) -> dict[int, int]:
    """For each input from which this axis of the result comes token by token, its own axis."""
    rule, length = node.operator.rows, (graph.spec(node.writes[0]).shape or ())[axis : axis + 1]
    specs = [graph.spec(value) if value else None for value in node.inputs]
    if not callable(rule) or node.subgraphs or any(s and s.shape is None for s in specs):
        return {}
    for along in rule(Call(specs, {**node.operator.defaults, **node.attributes}, 1)):
        dims = {i: (graph.spec(node.inputs[i]).shape or ())[a] for i, a in along.inputs.items()}
        kept = {i: a for i, a in along.inputs.items() if dims[i] != 1 or i not in along.broadcast}
        if along.output_axis(0) == axis and not along.stated:
            return kept if all((dims[index],) == length for index in kept) else {}
    return {}
