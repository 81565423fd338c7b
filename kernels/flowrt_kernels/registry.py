"""Each operator is declared once, here: its versions, its NumPy kernel, its shapes, the axes
along which it keeps rows separate, and the kind and amount of work that it does.

A kernel's signature is its schema. Inputs are positional and attributes keyword-only, so an
attribute that the kernel would not read is refused when the model loads.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeVar

from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec, Value

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# A kernel with this keyword is told how many outputs its node has.
OUTPUT_COUNT = "output_count"
# A kernel with this keyword is told which of its inputs it may write to: see `Operator.in_place`.
OVERWRITE = "overwrite"


class Body(Protocol):
    """A subgraph attribute as a kernel sees it: a function, already closed over outer values."""

    @property
    def output_specs(self) -> Sequence[Spec]:
        """What is known of its outputs, for a loop that never calls it."""

    def __call__(self, *inputs: Value) -> Sequence[Value]: ...


@dataclass(frozen=True)
class Call:
    """A node as shape rules see it.

    Attributes include the kernel's defaults. A subgraph attribute is a function from the specs
    of its inputs to the specs of its outputs; its last call must hold for every iteration.
    """

    inputs: Sequence[Spec | None]
    attributes: Mapping[str, Any]
    output_count: int

    def __getitem__(self, index: int) -> Spec:
        """A required input."""
        spec = self.optional(index)
        if spec is None:
            raise ValueError(f"input {index} is required")
        return spec

    def optional(self, index: int) -> Spec | None:
        return self.inputs[index] if index < len(self.inputs) else None


Infer = Callable[[Call], Spec | Sequence[Spec]]


@dataclass(frozen=True)
class BatchAxis:
    """An axis that runs through a node without its slices meeting.

    Wherever the axis is equally long in these inputs and in the outputs, slice i of each output
    comes from slice i of these inputs and from the whole of the others, the same way for every i.
    """

    inputs: Mapping[int, int]
    """Which axis it is, by the index of each input that has it."""
    outputs: int | Sequence[int]
    """Which axis it is in all outputs, or in each."""
    broadcast: Collection[int] = ()
    """The inputs in which it may have length 1 instead."""
    stated: Collection[tuple[int, int]] = ()
    """The (input, element) pairs that only say how long it is, as in the shape given to Expand."""

    def output_axis(self, index: int) -> int:
        return self.outputs if isinstance(self.outputs, int) else self.outputs[index]


# The row rule of an operator that gives its first input's elements, in order, under another shape.
IN_ORDER: Final = "in order"

RowRule = Callable[[Call], Iterable[BatchAxis]] | Literal["in order"]

Kind = Literal["shape", "view", "move", "fill", "elementwise", "product", "other"]
"""What an operator does: read only its inputs' shapes (Shape), give a view of its first input
(Reshape, Slice), copy elements (Concat, Gather), fill a new tensor (Range), compute each element
from the matching ones (Add, Relu), sum products (MatMul, Conv, Attention), or anything else."""


class Shapes(NamedTuple):
    """A node as a count of its arithmetic sees it."""

    inputs: Sequence[tuple[int, ...]]
    output: tuple[int, ...]
    attributes: Mapping[str, Any]

    def input(self, index: int) -> tuple[int, ...]:
        """The input's shape, or `()` if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ()


FlopRule = Callable[[Shapes], int]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    domain: str
    since: int
    kernel: Callable[..., Any]
    infer: Infer
    pure: bool = True
    """False if equal inputs may give different outputs, so that it is never folded or merged."""
    prepared: bool = False
    """`kernel` takes the constant inputs (None for the others) and returns the real kernel."""
    custom: bool = False
    rows: RowRule | None = None
    """The node's batch axes. Without a rule, the rows of a batch are taken to interact."""
    kind: Kind = "other"
    flops: FlopRule | None = None
    """Its arithmetic. Without a rule, it is one operation for each element, or none for a move."""
    epilogue: tuple[str, ...] | None = None
    """For an activation that a product can apply to its result: its parameters' names, in order."""
    in_place: Mapping[int, int] | None = None
    """For each input that an output can be written over, that output. Both are indices.

    Where the caller allows it, the node's `overwrite` attribute lists the input, and the kernel may
    update and return it. Doing that twice must give the same, so that a failed run can be repeated.
    """

    @property
    def moves_data(self) -> bool:
        return self.kind in ("view", "move")

    @cached_property
    def qualified_name(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.kernel).parameters.values())

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {k: v for k, v in self._keywords.items() if v is not inspect.Parameter.empty}

    def check(self, given_inputs: Sequence[bool], attributes: Sequence[str]) -> None:
        """Raise ValueError unless the kernel can take these inputs and attributes."""
        known = [name for name in self._keywords if name not in (OUTPUT_COUNT, OVERWRITE)]
        for name in attributes:
            if name not in known:
                raise ValueError(f"unknown attribute {name!r}; it has {', '.join(known) or 'none'}")
        for name in known:
            if name not in self.defaults and name not in attributes:
                raise ValueError(f"the attribute {name!r} is required")
        positional = [p for p in self._parameters if p.kind < p.VAR_POSITIONAL]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        if len(given_inputs) > len(positional) and not variadic:
            raise ValueError(f"it takes at most {len(positional)} inputs, got {len(given_inputs)}")
        for index, parameter in enumerate(positional):
            given = index < len(given_inputs) and given_inputs[index]
            if not given and parameter.default is parameter.empty:
                raise ValueError(f"input {index} ({parameter.name}) is required")

    def bind(
        self,
        attributes: Mapping[str, Any],
        output_count: int,
        constants: Callable[[], Sequence[Array | None]],
    ) -> Callable[..., Any]:
        """A function of the inputs alone. It returns one value, or a tuple of several."""
        if OUTPUT_COUNT in self._keywords:
            attributes = {**attributes, OUTPUT_COUNT: output_count}
        if self.prepared:
            kernel: Callable[..., Any] = self.kernel(*constants(), **attributes)
            return kernel
        return partial(self.kernel, **attributes) if attributes else self.kernel

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.custom:
            return require_operator, (self.name, self.domain, self.since)
        import cloudpickle

        # By value, because another process has not run the user's `register_op`.
        return _unpickle, (cloudpickle.dumps([getattr(self, f.name) for f in fields(self)]),)


def _unpickle(payload: bytes) -> Operator:
    import cloudpickle

    return Operator(*cloudpickle.loads(payload))


_operators: dict[tuple[str, str], dict[int, Operator]] = {}


def register(operator: Operator) -> None:
    versions = _operators.setdefault((operator.domain, operator.name), {})
    if operator.since in versions and not operator.custom:
        raise ValueError(f"{operator.qualified_name} is declared twice for opset {operator.since}")
    versions[operator.since] = operator


def op(
    name: str,
    *,
    infer: Infer,
    since: int = 1,
    domain: str = "",
    pure: bool = True,
    prepared: bool = False,
    rows: RowRule | None = None,
    kind: Kind | None = None,
    flops: FlopRule | None = None,
    epilogue: tuple[str, ...] | None = None,
    in_place: Mapping[int, int] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Declare an operator from opset `since` until its next declaration.

    `Operator` explains the keywords. With `flops`, the kind is "product" unless it is given.
    """

    def declare(kernel: Kernel) -> Kernel:
        operator = Operator(name, domain, since, kernel, infer, pure, prepared, rows=rows)
        work = kind or ("product" if flops else "other")
        register(replace(operator, kind=work, flops=flops, epilogue=epilogue, in_place=in_place))
        return kernel

    return declare


def all_operators() -> Mapping[tuple[str, str], Mapping[int, Operator]]:
    """Every declaration, by (domain, name) and then by first opset."""
    importlib.import_module("flowrt_kernels.ops")
    return _operators


def find_operator(name: str, domain: str = "", opset: int | None = None) -> Operator | None:
    """The newest declaration not above `opset`, or the newest of all."""
    versions = all_operators().get((domain, name), {})
    usable = [since for since in versions if opset is None or since <= opset]
    return versions[max(usable)] if usable else None


def require_operator(name: str, domain: str = "", opset: int | None = None) -> Operator:
    operator = find_operator(name, domain, opset)
    if operator is None:
        raise LookupError(f"no operator {name!r} in domain {domain!r} at opset {opset}")
    return operator
