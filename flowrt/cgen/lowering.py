"""Lowers a graph to C steps, node by node, and collects everything unsupported into one error."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flowrt import errors
from flowrt.cgen.elements import Unsupported, element
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.tensor import OptionalTensor, Shape, Tensor, Value, constant, require_exportable
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import BOOL, DType
from flowrt_kernels.specs import Spec

Lowering = TypeVar("Lowering", bound=Callable[..., "Value | Sequence[Value | None]"])

_LOWERINGS: dict[str, Callable[..., Any]] = {}
_TAKE_OPTIONALS: set[str] = set()
_NO_LOWERING = "C export lacks this operator"
_NAMES_SHOWN = 3
_STATUSES: dict[type, str] = {IndexError: "BAD_INDEX", ZeroDivisionError: "DIVISION_BY_ZERO"}


def lowers(*ops: str, optionals: bool = False) -> Callable[[Lowering], Lowering]:
    """Register a lowering: a function from an emitter, an `Op` and the inputs to the outputs.

    It raises Unsupported for what it cannot write, and ValueError for a fault in the model.
    """

    def declare(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(ops, lowering))
        _TAKE_OPTIONALS.update(ops if optionals else ())
        return lowering

    return declare


def lowered_operators() -> list[str]:
    importlib.import_module("flowrt.cgen.ops")
    return sorted(_LOWERINGS)


def held(spec: Spec) -> Spec:
    """The spec inside an optional. Any other spec is returned unchanged."""
    return spec.element if spec.kind == "optional" and spec.element else spec


def shape_and_type(spec: Spec) -> tuple[Shape, DType]:
    """The shape and type of a tensor, or of the one that an optional holds."""
    spec = held(spec)
    if spec.kind != "tensor":
        raise Unsupported(f"C export has no type for a {spec.kind}")
    if spec.dtype is not None:
        element(spec.dtype)
    if spec.dtype is None or spec.static_shape is None:
        raise Unsupported("the size of its result is known only at run time")
    require_exportable(spec.dtype, math.prod(spec.static_shape))
    return spec.static_shape, spec.dtype


def allocate(emit: Emitter, spec: Spec) -> Value:
    tensor = emit.empty(*shape_and_type(spec))
    return OptionalTensor(tensor, emit.empty((), BOOL)) if spec.kind == "optional" else tensor


def store(emit: Emitter, target: Value, source: Value) -> None:
    """Copy a value. An optional that is empty has no elements to read."""
    if isinstance(target, Tensor):
        if isinstance(source, OptionalTensor):
            emit.require("present", "EMPTY_OPTIONAL", present=source.present)
        tensor = source.value if isinstance(source, OptionalTensor) else source
        if tensor.shape != target.shape:
            raise Unsupported("the size of a value changes at run time")
        emit.assign(target, "x", x=tensor)
    elif isinstance(source, Tensor):
        store(emit, target.value, source)
        store(emit, target.present, constant(True))
    else:
        if source.present.values is None or source.present.values:
            with emit.program.branch(source.present):
                store(emit, target.value, source.value)
        store(emit, target.present, source.present)


@dataclass(frozen=True)
class Op:
    """A node as its lowering sees it."""

    node: Node
    outputs: Sequence[Spec]
    body: Callable[..., list[Value]]
    """Writes the steps of the subgraph with this name, for these inputs."""

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attribute(attribute)

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.node.operator.defaults, **self.node.attributes}

    @property
    def name(self) -> str:
        return self.node.operator.name

    @property
    def since(self) -> int:
        return self.node.operator.since

    @property
    def shape(self) -> Shape:
        return shape_and_type(self.outputs[0])[0]

    @property
    def dtype(self) -> DType:
        return shape_and_type(self.outputs[0])[1]


class _Reported(Exception):
    """A node cannot be lowered, for a reason that has already been recorded."""


class GraphLowering:
    def __init__(self, emit: Emitter, main: Graph) -> None:
        self._emit, self._main = emit, main
        self._known = set(lowered_operators())
        self._refusals: dict[tuple[str, str], dict[str, None]] = {}

    def refuse(self, what: str, name: str, reason: object) -> None:
        self._refusals.setdefault((what, str(reason)), {})[name] = None

    def require_all_supported(self) -> None:
        if not self._refusals:
            return
        lines = [
            f"\n  {what}: {reason} ({_some(list(names))})"
            for (what, reason), names in sorted(self._refusals.items())
        ]
        raise errors.NotImplemented(f"the model cannot be written in C:{''.join(lines)}")

    def graph(self, graph: Graph, given: Sequence[Value | None]) -> list[Value | None]:
        """The outputs, from the inputs and captures. None stands for a value that was refused."""
        values = dict(zip(graph.inputs + graph.captures, given, strict=True))

        def read(name: str) -> Value | None:
            if name not in values:
                values[name] = self._constant(graph, name)
            return values[name]

        for node in graph.ordered():
            inputs = {name: read(name) for name in node.reads}
            values.update(zip(node.outputs, self._node(graph, node, inputs), strict=True))
        return [read(name) for name in graph.outputs]

    def _constant(self, graph: Graph, name: str) -> Tensor | None:
        try:
            return constant(graph.constants[name].read(), label=name)
        except Unsupported as reason:
            self.refuse("constant", name, reason)
            return None

    def _node(
        self, graph: Graph, node: Node, inputs: dict[str, Value | None]
    ) -> Sequence[Value | None]:
        specs = [graph.spec(name) for name in node.outputs]
        try:
            if node.op not in self._known or node.operator.custom:
                raise Unsupported(_NO_LOWERING)
            if None in inputs.values():
                raise _Reported
            return self._lower(node, specs, inputs)
        except Unsupported as reason:
            self.refuse(node.op, node.name, reason)
        except _Reported:
            pass
        except (ValueError, IndexError, ZeroDivisionError) as error:
            # A subgraph may never run, so an error in one becomes a status at run time.
            if graph is not self._main and type(error) in _STATUSES:
                self._emit.require("false", _STATUSES[type(error)])
                return [self._placeholder(spec) for spec in specs]
            given = ", ".join(repr(graph.spec(name)) for name in node.reads)
            raise errors.InvalidGraph(f"{node}: {error}; its inputs are {given}") from error
        for body in node.subgraphs.values():
            self._refuse_operators(body)
        return [self._placeholder(spec) for spec in specs]

    def _lower(
        self, node: Node, specs: list[Spec], inputs: dict[str, Value | None]
    ) -> Sequence[Value | None]:
        named = [(index, specs[index]) for index, name in enumerate(node.outputs) if name]
        if node.op not in _TAKE_OPTIONALS:
            if any(isinstance(value, OptionalTensor) for value in inputs.values()):
                raise Unsupported("it is given an optional")
            for _, spec in named:
                shape_and_type(spec)

        def begin() -> None:
            stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.operator.name).lower()
            self._emit.program.begin(stem, ", ".join(node.origins) or node.name)

        def body(name: str, *given: Value) -> list[Value]:
            results = self.graph(node.subgraphs[name], [*given, *map(inputs.get, node.captures)])
            if None in results:
                raise _Reported
            begin()
            return [result for result in results if result is not None]

        begin()
        op = Op(node, specs, body)
        made = _LOWERINGS[node.op](self._emit, op, *map(inputs.get, node.inputs))
        results = [made] if isinstance(made, Tensor | OptionalTensor) else list(made)
        for index, spec in named:
            _check(results[index], spec)
        return (results + [None] * len(specs))[: len(specs)]

    def _refuse_operators(self, body: Graph) -> None:
        """List what is missing in a subgraph that may not have been walked."""
        for node in body.ordered():
            if node.op not in self._known:
                self.refuse(node.op, node.name, _NO_LOWERING)
            for inner in node.subgraphs.values():
                self._refuse_operators(inner)

    def _placeholder(self, spec: Spec) -> Value | None:
        """A dummy result, so that lowering can continue and find other unsupported nodes."""
        try:
            return allocate(self._emit, spec)
        except Unsupported:
            return None


def _check(result: Value, spec: Spec) -> None:
    if isinstance(result, Tensor) and (result.shape, result.dtype) != shape_and_type(spec):
        raise ValueError(f"its result must be {spec}, got {Spec(result.dtype, result.shape)}")


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name) for name in names[:_NAMES_SHOWN])
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else "")
