"""A builder that lowers the operations of WebNN and `.pfm` to ONNX nodes.

Each node's output shapes are inferred as it is added, by the operator's own shape rule. An invalid
node raises ValueError, and the caller adds the place in the file or the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flowrt.formats.limits import MAX_DENSIFIED_BYTES, MAX_INLINED_NODES
from flowrt.formats.onnx.declarations import check_shape
from flowrt.formats.onnx.scopes import UniqueNames
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.model import Model, ModelMetadata
from flowrt_kernels import dtypes, sizes
from flowrt_kernels.dtypes import INT64, Array, DType
from flowrt_kernels.registry import Call, Operator, require_operator
from flowrt_kernels.sizes import Dim, Shape, Size
from flowrt_kernels.specs import Spec

OPSET = 21

_SIZE_OPERATORS = {
    "add": "Add",
    "mul": "Mul",
    "floordiv": "Div",
    "min": "Min",
    "max": "Max",
    "broadcast": "Max",
}


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A symbolic tensor in an `Assembly`. Its methods and operators add nodes."""

    assembly: Assembly
    spec: Spec
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def apply(self, op: str, *others: Term | float | None, **attributes: Any) -> Term:
        """Add a node with one output. A number becomes a scalar of this term's type."""
        terms = [
            other if isinstance(other, Term | None) else self.assembly.literal(other, self.dtype)
            for other in others
        ]
        return self.assembly.node(op, [self, *terms], attributes)[0]

    def __add__(self, other: Term | float) -> Term:
        return self.apply("Add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("Sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("Mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("Div", other)

    def cast(self, dtype: DTypeLike) -> Term:
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else self.apply("Cast", to=dtypes.to_code(wanted))

    def with_sizes(self, op: str, *lists: Iterable[Dim], **attributes: Any) -> Term:
        """Apply an operator whose other inputs are lists of sizes or axes."""
        return self.apply(op, *map(self.assembly.sizes, lists), **attributes)

    def reshaped(self, shape: Iterable[Dim]) -> Term:
        wanted = tuple(shape)
        if wanted == self.shape:
            return self
        # A symbolic size may be 0, which Reshape by default reads as "copy this size".
        may_be_empty = any(isinstance(dim, Size) or dim == 0 for dim in wanted)
        return self.with_sizes("Reshape", wanted, allowzero=int(may_be_empty and -1 not in wanted))

    def transposed(self, order: Iterable[int]) -> Term:
        perm = tuple(order)
        return self if perm == tuple(range(self.rank)) else self.apply("Transpose", perm=perm)

    def __repr__(self) -> str:
        return repr(self.spec)


@dataclass(frozen=True)
class _Step:
    operator: Operator
    inputs: Sequence[Term | None]
    outputs: Sequence[Term]
    attributes: Mapping[str, Any]
    origin: str


class Assembly:
    def __init__(self) -> None:
        self.origin = ""
        """The prefix for the names of the nodes that are added next."""
        self.weights: dict[Term, Weight] = {}
        self._steps: list[_Step] = []
        self._size_places: dict[Size, tuple[int, int]] = {}
        self._inputs: list[Term] = []

    def input(self, dtype: DType, shape: Shape) -> Term:
        term = self._term(Spec(dtype, shape))
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size):
                self._size_places.setdefault(dim, (len(self._inputs), axis))
        self._inputs.append(term)
        return term

    def constant(self, weight: Weight) -> Term:
        term = self._term(weight.spec)
        self.weights[term] = weight
        return term

    def literal(self, value: Any, dtype: DTypeLike) -> Term:
        with np.errstate(over="ignore"):
            return self.constant(Weight.of(np.array(value, dtype)))

    def filled(self, shape: Shape, value: float, dtype: DType) -> Term:
        return self.literal(value, dtype).with_sizes("Expand", shape)

    def sizes(self, dims: Iterable[Dim]) -> Term:
        """The sizes as an int64 vector. Symbolic ones are computed from the inputs' shapes."""
        listed = list(dims)
        if not any(isinstance(dim, Size) for dim in listed):
            return self.literal(listed, INT64)
        return self.node("Concat", [*map(self._size, listed)], {"axis": 0})[0]

    def _size(self, dim: Dim) -> Term:
        formula = sizes.formula(dim, self._size_places.get)
        if formula is None:
            raise ValueError(f"the size {dim} does not follow from the sizes of the inputs")

        def applying(op: str) -> Callable[[Term, Term], Term]:
            return lambda left, right: left.apply(op, right)

        return sizes.interpret(
            formula,
            lambda number: self.literal([number], INT64),
            lambda source, axis: self._inputs[source].apply("Shape", start=axis, end=axis + 1),
            {function: applying(op) for function, op in _SIZE_OPERATORS.items()},
        )

    def node(
        self, op: str, inputs: Sequence[Term | None], attributes: Mapping[str, Any], count: int = 1
    ) -> list[Term]:
        if len(self._steps) + count > MAX_INLINED_NODES:
            raise ValueError(f"the graph is past the limit of {MAX_INLINED_NODES:,} nodes")
        operator = require_operator(op, "", OPSET)
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        operator.check([term is not None for term in given], list(attributes))
        specs = [term.spec if term else None for term in given]
        try:
            inferred = operator.infer(Call(specs, {**operator.defaults, **attributes}, count))
        except (ArithmeticError, LookupError, TypeError) as error:
            raise ValueError(f"{op} cannot take these inputs: {error}") from error
        found = [inferred] if isinstance(inferred, Spec) else inferred[:count]
        outputs = [*map(self._term, found)]
        self._steps.append(_Step(operator, given, outputs, attributes, self.origin))
        return outputs

    def _term(self, spec: Spec) -> Term:
        if spec.dtype is None or spec.shape is None:
            raise ValueError("the rank of its result is not known until the model runs")
        check_shape(spec.shape)
        return Term(self, spec, spec.dtype, spec.shape)

    def model(
        self,
        inputs: Mapping[str, Term],
        outputs: Mapping[str, Term],
        names: Mapping[Term, str],
        metadata: ModelMetadata,
    ) -> Model:
        """A model of the nodes that `outputs` need. A value not in `names` gets a new name."""
        graph = Graph(metadata.graph_name)
        steps, needed = self._needed_for(outputs.values())
        value_names = UniqueNames([*inputs, *outputs, *names.values()])
        node_names = UniqueNames()
        known = {**names, **{term: name for name, term in inputs.items()}}

        def name_of(term: Term, stem: str) -> str:
            if term not in known:
                known[term] = value_names.claim(stem)
            return known[term]

        for position, step in enumerate(steps):
            is_last = any(term in names for term in step.outputs)
            stem = step.origin if is_last else f"{step.origin}/{step.operator.name}"
            name = node_names.claim(stem)
            reads = tuple(name_of(t, f"{name}/constant") if t else "" for t in step.inputs)
            writes = tuple(name_of(term, name) for term in step.outputs)
            graph.add(
                Node(name, step.operator, reads, writes, step.attributes, {}, (), (name,), position)
            )
        graph.inputs = list(inputs)
        graph.outputs = [name_of(term, "constant") for term in outputs.values()]
        graph.constants = {known[t]: weight for t, weight in self.weights.items() if t in needed}
        graph.specs = {name: term.spec for name, term in inputs.items()}
        declared = {name: Spec(term.dtype, _declared(term)) for name, term in outputs.items()}
        return Model(graph, dict(graph.specs), declared, metadata=metadata)

    def _needed_for(self, outputs: Iterable[Term]) -> tuple[list[_Step], set[Term | None]]:
        needed: set[Term | None] = set(outputs)
        steps = []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        return steps[::-1], needed


def repeated(values: Array, shape: tuple[int, ...]) -> Weight:
    """A weight of `shape` that repeats `values`. A large one is only allocated when read."""
    check_shape(shape)
    if math.prod(shape) * values.itemsize > MAX_DENSIFIED_BYTES:
        spec = Spec(values.dtype, shape)
        raise ValueError(f"{spec} is past the limit of {MAX_DENSIFIED_BYTES:,} bytes")

    def fill(pattern: Array) -> Array:
        return (
            np.full(shape, pattern.ravel()[0]) if pattern.size == 1 else np.resize(pattern, shape)
        )

    return Weight.derived("repeated", fill, Weight.of(values), dtype=values.dtype, shape=shape)


def _declared(term: Term) -> Shape:
    return tuple(sizes.unknown() if sizes.is_unknown(dim) else dim for dim in term.shape)
