"""A WebNN graph in two forms: its builder calls, for saving, and ONNX nodes, for running."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowrt.formats.assembly import Assembly, Term
from flowrt.formats.webnn.arguments import MAX_SIZE, Dynamic
from flowrt.formats.webnn.operation import OPERATIONS, Operation
from flowrt.graph import Weight
from flowrt.graph.model import Model, ModelMetadata
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import DType
from flowrt_kernels.sizes import Dim

_MAX_FORMULA_LENGTH = 200
_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Call:
    operation: Operation
    arguments: Mapping[str, Any]
    """The arguments that the caller gave, without defaults."""
    label: str
    results: Sequence[Term]


@dataclass
class Recording:
    """A graph being built. A call that raises ValueError leaves it unchanged."""

    name: str = "graph"
    assembly: Assembly = field(default_factory=Assembly)
    inputs: dict[str, Term] = field(default_factory=dict)
    constants: list[Term] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    names: dict[Term, str] = field(default_factory=dict)
    """The inputs' names, and those that a file gave to other operands."""
    max_sizes: dict[str, int] = field(default_factory=dict)
    _operands: set[Term] = field(default_factory=set)

    def input(self, name: str, dtype: DType, shape: Sequence[int | Dynamic]) -> Term:
        if name in self.inputs:
            raise ValueError(f"there is already an input named {name!r}")
        limits = dict(self.max_sizes)
        for dim in shape:
            if isinstance(dim, Dynamic):
                if not dim.name or not dim.max_size:
                    raise ValueError("a dynamic size needs a name and a maximum above 0")
                limits[dim.name] = min(dim.max_size, limits.get(dim.name, MAX_SIZE))
        dims = tuple(sizes.symbol(d.name, least=1) if isinstance(d, Dynamic) else d for d in shape)
        term = self.inputs[name] = self.assembly.input(dtype, dims)
        self.max_sizes, self.names[term] = limits, name
        self._operands.add(term)
        return term

    def constant(self, weight: Weight) -> Term:
        term = self.assembly.constant(weight)
        self.constants.append(term)
        self._operands.add(term)
        return term

    def call(
        self, operation: Operation, given: Mapping[str, Any], label: str = "", origin: str = ""
    ) -> Term | list[Term]:
        """Record and lower one operation. Its nodes are named after `label`, or else `origin`."""
        arguments = operation.checked(given)
        self.assembly.origin = label or origin or f"{operation.file_name}_{len(self.calls)}"
        lowered = operation.lower(**{k: self._resolved(v) for k, v in arguments.items()})
        results = [*map(self._distinct, [lowered] if isinstance(lowered, Term) else lowered)]
        self.calls.append(Call(operation, arguments, label, results))
        self._operands.update(results)
        return results[0] if isinstance(lowered, Term) else results

    def _distinct(self, result: Term) -> Term:
        """Add an Identity if an operation returned its input: each result is a new operand."""
        if any(isinstance(size, int) and size > MAX_SIZE for size in result.shape):
            raise ValueError(f"its result {result} has a size past the limit of {MAX_SIZE:,}")
        return result.apply("Identity") if result in self._operands else result

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._size(v.name) if isinstance(v, Dynamic) else v for v in value)
        return value

    def _size(self, name: str) -> Dim:
        """An input's size of this name, or the value of a formula such as "height / 2"."""
        if name in self.max_sizes:
            return sizes.symbol(name, least=1)
        try:
            short = len(name) <= _MAX_FORMULA_LENGTH
            return self._evaluated(ast.parse(name.strip() if short else "", mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError):
            return sizes.unknown()

    def _evaluated(self, formula: ast.expr) -> Dim:
        match formula:
            case ast.Constant(int(number)) if number <= MAX_SIZE:
                return number
            case ast.Name(name) if name in self.max_sizes:
                return self._size(name)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._evaluated(left), self._evaluated(right))
        raise ValueError("not a formula of the inputs' sizes")

    def largest_shape(self, term: Term) -> list[int]:
        """The shape when every dynamic size is at its maximum."""
        dims = [sizes.substitute(dim, self.max_sizes) for dim in term.shape]
        fixed = [dim for dim in dims if isinstance(dim, int)]
        if len(fixed) != len(dims):
            raise ValueError(f"the sizes of {term} are not known until the graph runs")
        return fixed


class Network:
    """A finished graph: the calls that its outputs need, with a name for every operand."""

    def __init__(self, recording: Recording, outputs: Mapping[str, Term]) -> None:
        self.recording = recording
        self.inputs = dict(recording.inputs)
        self.names = dict(recording.names)
        self.outputs: dict[str, Term] = {}
        self.calls = list(recording.calls)
        computed = {term for call in self.calls for term in call.results}
        for name, term in outputs.items():
            if name not in self.inputs and self.names.get(term) != name:
                fresh = term in computed and term not in self.names
                term = term if fresh else self._copy(term, name)
                self.names[term] = name
            self.outputs[name] = term
        self.needed = self._drop_unneeded_calls()
        self.constants = [term for term in recording.constants if term in self.needed]
        self._name_the_rest()

    def _copy(self, term: Term, name: str) -> Term:
        """An operand has one name, so a second name needs a second operand."""
        term.assembly.origin = name
        copy = term.apply("Identity")
        self.calls.append(Call(OPERATIONS["identity"], {"x": term}, "", [copy]))
        return copy

    def _drop_unneeded_calls(self) -> set[Term]:
        needed, kept = set(self.outputs.values()), []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                kept.append(call)
                needed.update(term for _, term in call.operation.operands(call.arguments))
        self.calls = kept[::-1]
        return needed

    def _name_the_rest(self) -> None:
        taken, numbers = {*self.names.values(), *self.outputs}, itertools.count()
        for term, stem in self._operands_and_stems():
            if term not in self.names:
                candidates = (f"{stem}_{number}" for number in numbers)
                self.names[term] = next(name for name in candidates if name not in taken)

    def _operands_and_stems(self) -> Iterator[tuple[Term, str]]:
        yield from ((term, "constant") for term in self.constants)
        for call in self.calls:
            yield from ((term, call.operation.file_name) for term in call.results)

    @property
    def needed_inputs(self) -> dict[str, Term]:
        return {name: term for name, term in self.inputs.items() if term in self.needed}

    def require_distinct_names(self) -> None:
        """A graph may reuse an input's name for an output, but no file can."""
        for name, term in self.outputs.items():
            if self.names[term] != name:
                raise ValueError(f"an input and an output are both named {name!r}; rename one")

    def model(self) -> Model:
        metadata = ModelMetadata(producer_name="WebNN", graph_name=self.recording.name)
        return self.recording.assembly.model(self.inputs, self.outputs, self.names, metadata)
