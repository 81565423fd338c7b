"""Work out every value's type, shape and, for small tensors, content.

Only the inputs' declarations are trusted. Exporters often leave stale shapes on other values.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from flowrt.errors import FlowrtError, InvalidGraph
from flowrt.graph.evaluate import bind_node
from flowrt.graph.graph import Graph
from flowrt.graph.node import Node
from flowrt_kernels import sizes
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import MAX_CONTENT, MAX_RANK, Spec


def infer_graph(graph: Graph, *, strict: bool = True) -> None:
    """Fill in `graph.specs`, starting from the specs of its inputs and captures.

    With `strict`, a node whose inputs are invalid raises. Subgraphs are inferred without it,
    because such a node may sit in a branch that is never taken.
    """
    for value in graph.inputs:
        graph.specs[value] = _name_unknowns(graph.spec(value), value)
    for node in graph.ordered():
        for value, spec in _output_specs(graph, node, strict).items():
            graph.specs[value] = _name_unknowns(spec, value)


def refine_node(graph: Graph, node: Node) -> list[str]:
    """Infer a node again after a rewrite, and return the outputs whose specs improved.

    Rewrites never change a value, so the facts known before still hold and are kept.
    """
    changed = []
    for value, spec in _output_specs(graph, node, strict=False).items():
        before = graph.spec(value)
        graph.specs[value] = _name_unknowns(_combine(before, spec), value)
        if not same_facts(before, graph.specs[value]):
            changed.append(value)
    return changed


def same_facts(a: Spec, b: Spec) -> bool:
    """Whether two specs of one value carry the same information."""
    if (a.kind, a.dtype, a.shape) != (b.kind, b.dtype, b.shape):
        return False
    if a.element is not None and b.element is not None:
        return same_facts(a.element, b.element)
    if a.constant is not None and b.constant is not None:
        return True
    return a.element is b.element and a.dims == b.dims


def _combine(old: Spec, new: Spec) -> Spec:
    if old.kind != "tensor" or new.kind != "tensor":
        return old if new.kind == "tensor" else new
    shape = old.shape if new.shape is None else new.shape
    if old.shape is not None and new.shape is not None and old.rank == new.rank:
        shape = tuple(
            was if isinstance(was, int) or sizes.is_unknown(now) else now
            for was, now in zip(old.shape, new.shape, strict=True)
        )
    content = old.content if new.content is None or old.constant is not None else new.content
    return Spec(old.dtype if new.dtype is None else new.dtype, shape, content)


def _output_specs(graph: Graph, node: Node, strict: bool) -> dict[str, Spec]:
    inputs = [graph.spec(value) if value else None for value in node.inputs]
    attributes = {**node.operator.defaults, **node.attributes}
    for name, body in node.subgraphs.items():
        attributes[name] = _body_rule(body, [*map(graph.spec, node.captures)])
    call = Call(inputs, attributes, len(node.outputs))
    try:
        inferred = node.operator.infer(call)
    except Exception as error:
        if strict:
            given = ", ".join(repr(spec) for spec in inputs if spec is not None)
            raise InvalidGraph(f"{node}: {error}; its inputs are {given or 'none'}") from error
        inferred = []
    specs = [inferred] if isinstance(inferred, Spec) else list(inferred)
    specs = _with_content(node, inputs, list(map(_bounded, specs[: len(node.outputs)])))
    pairs = zip_longest(node.outputs, specs, fillvalue=None)
    return {value: spec or Spec() for value, spec in pairs if value}


def _bounded(spec: Spec) -> Spec:
    """Drop an impossible shape. Otherwise a chain of nodes could grow it exponentially."""
    shape = spec.shape or ()
    if len(shape) > MAX_RANK or any(isinstance(d, int) and d > sizes.MAX_SIZE for d in shape):
        return Spec(spec.dtype)
    return spec


def _with_content(node: Node, inputs: Sequence[Spec | None], specs: list[Spec]) -> list[Spec]:
    """Constant-fold the node's specs if all its inputs are known and its outputs are small."""
    if any(spec is not None and spec.constant is None for spec in inputs):
        return specs
    small = all(isinstance(spec.size, int) and spec.size <= MAX_CONTENT for spec in specs)
    if specs and small and node.operator.pure and not node.subgraphs:
        arrays = [None if spec is None else spec.constant for spec in inputs]
        # A kernel that fails here fails again, with its message, if the node ever runs.
        with suppress(FlowrtError), np.errstate(all="ignore"):
            return [Spec.of(np.asarray(r)) for r in bind_node(node, lambda: arrays)(arrays)]
    return specs


def _body_rule(body: Graph, captured: Sequence[Spec]) -> Callable[..., list[Spec]]:
    def infer_body(*inputs: Spec) -> list[Spec]:
        if len(inputs) != len(body.inputs):
            raise ValueError(f"its subgraph takes {len(body.inputs)} inputs, not {len(inputs)}")
        body.specs.update(zip(body.inputs + body.captures, [*inputs, *captured], strict=True))
        infer_graph(body, strict=False)
        # A size that the body itself defines may differ from one call of it to the next.
        outer = {s for spec in (*inputs, *captured) for d in _dims(spec) for s in sizes.symbols(d)}
        return [
            _forget(body.spec(value), lambda dim: not sizes.symbols(dim) <= outer)
            for value in body.outputs
        ]

    return infer_body


def _name_unknowns(spec: Spec, value: str) -> Spec:
    """Name each unknown size after where it first appears, so that later nodes can share it.

    A sequence's elements may differ from each other, so their sizes stay unknown.
    """
    if not any(map(sizes.is_unknown, _dims(spec))):
        return spec
    named = _forget(spec, sizes.is_unknown)
    if named.shape is None:
        return named
    shape = tuple(
        sizes.symbol(f"{value}[{axis}]") if sizes.is_unknown(dim) else dim
        for axis, dim in enumerate(named.shape)
    )
    return replace(named, shape=shape)


def _dims(spec: Spec) -> list[Size]:
    if spec.content is None and spec.element is None:
        return [dim for dim in spec.shape or () if type(dim) is Size]
    symbolic_content = spec.dims if spec.constant is None else None
    found = [dim for dim in (*(spec.shape or ()), *(symbolic_content or ())) if type(dim) is Size]
    return found if spec.element is None else found + _dims(spec.element)


def _forget(spec: Spec, unusable: Callable[[Dim], bool]) -> Spec:
    if spec.element is not None:
        return replace(spec, element=_forget(spec.element, unusable))
    if spec.constant is None and any(map(unusable, spec.dims or ())):
        spec = replace(spec, content=None)
    if spec.shape is None:
        return spec
    return replace(spec, shape=tuple(sizes.unknown() if unusable(d) else d for d in spec.shape))
