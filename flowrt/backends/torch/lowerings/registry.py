"""The table of lowerings.

Like a NumPy kernel, a lowering takes its inputs by position and its attributes as keywords. A node
is refused if it has an input, an output or an attribute's value that the function would not see.

Three keywords are not attributes. `run` is the run's `RunState`, `kernel` is the node's own NumPy
kernel, which has read all its attributes, and `output_count` is the number of its outputs.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from flowrt.backends.torch.run_state import RunState
from flowrt.graph import Graph, Node
from flowrt_kernels.locks import cached_property
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.registry import OUTPUT_COUNT, Operator, require_operator

_Function = TypeVar("_Function", bound=Callable[..., Any])

Layout: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    host: Collection[int] = ()
    """The inputs that it gets as NumPy arrays, such as axes and shapes."""
    outputs: int | None = 1
    """How many it can give. None is any number."""
    floats: bool = False
    """Its first input must be floating-point."""
    ignores: Collection[str] = ()
    """Attributes that do not change the result."""
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    """For some inputs, how a weight is best laid out in memory."""
    refuses: Callable[[Graph, Node], str | None] = lambda graph, node: None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _keywords(self) -> set[str]:
        return {p.name for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def input_count(self) -> int | None:
        """None if it takes any number."""
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        return None if variadic else len(self._parameters) - len(self._keywords)

    def refusal(self, graph: Graph, node: Node) -> str | None:
        for side, names, count in (
            ("input", node.inputs, self.input_count),
            ("output", node.outputs, self.outputs),
        ):
            if count is not None and (extra := next(filter(None, names[count:]), None)):
                return f"the lowering of {node.op} lacks the optional {side} {extra!r}"
        for name, value in node.attributes.items():
            read = name in self._keywords or name in self.ignores or "kernel" in self._keywords
            if not read and value != node.operator.defaults.get(name):
                return f"the lowering of {node.op} lacks {name}={value!r}"
        dtype = graph.spec(node.input(0)).dtype
        if self.floats and (dtype is None or not is_float(dtype)):
            return f"the lowering of {node.op} takes only floats, not {dtype}"
        return self.refuses(graph, node)

    def bind(self, node: Node) -> Callable[[RunState, list[Any]], Sequence[Any]]:
        count = len(node.outputs)
        given = {**node.operator.defaults, **node.attributes, OUTPUT_COUNT: count}
        if "kernel" in self._keywords:
            given["kernel"] = node.operator.bind(node.attributes, count, list)
        function = partial(self.function, **{k: given[k] for k in self._keywords if k in given})
        takes_run = "run" in self._keywords

        def call(run: RunState, inputs: list[Any]) -> Sequence[Any]:
            result = function(*inputs, run=run) if takes_run else function(*inputs)
            return result if isinstance(result, tuple) else (result,)

        return call


_lowerings: dict[Operator, Lowering] = {}


def lowering(*operators: str, **facts: Any) -> Callable[[_Function], _Function]:
    """Declare a lowering for operators such as ``Concat-1/4``, which is two versions of Concat.

    The keywords are fields of `Lowering`.
    """

    def declare(function: _Function) -> _Function:
        for operator in operators:
            qualified, _, versions = operator.partition("-")
            domain, _, name = qualified.rpartition(".")
            for since in map(int, versions.split("/")):
                _lowerings[require_operator(name, domain, since)] = Lowering(function, **facts)
        return function

    return declare


def find_lowering(node: Node) -> Lowering | None:
    return None if node.operator.custom else _lowerings.get(node.operator)
