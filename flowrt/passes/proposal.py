"""Rewrite rules, and the proposals that they return. Nothing here edits a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flowrt.graph import Graph, Node, Weight
from flowrt_kernels.registry import Operator, require_operator


@dataclass(frozen=True)
class Replace:
    """Take out `old` and put in `new`, which is in topological order.

    A value that `old` wrote lives on if a new node writes it, or if it is a key of `constants`
    or `aliases`. The driver declines the proposal if anything still needs one of the others.
    """

    old: Sequence[Node]
    new: Sequence[Node] = ()
    constants: Mapping[str, Weight] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Values that are equal to another, which their readers will read instead."""
    inlined: bool = False
    """The new nodes are the model's own, and keep their origins and positions."""


@dataclass(frozen=True)
class Declined:
    """The pattern is there, but the rewrite would be wrong or no gain."""

    reason: str


Proposal: TypeAlias = Replace | Declined | None
Propose: TypeAlias = Callable[[Node], Proposal]


@dataclass(frozen=True)
class Rule:
    name: str
    roots: frozenset[str]
    """The operators that it is tried on. Empty means all."""
    start: Callable[[Graph], Propose | None]
    """It gives None for a graph in which it can match nothing."""


def rule(*roots: str) -> Callable[[Callable[[Graph, Node], Proposal]], Rule]:
    """Declare a rule, named after its function, for nodes of these operators or else of all."""
    return lambda propose: Rule(
        propose.__name__, frozenset(roots), lambda graph: partial(propose, graph)
    )


def indexed_rule(*roots: str) -> Callable[[Callable[[Graph], Propose | None]], Rule]:
    """Declare a rule with state for each graph: it takes the graph, and returns the matcher."""
    return lambda start: Rule(start.__name__, frozenset(roots), start)


class Builder:
    """Gathers the nodes and constants of a proposal. The result is named after `root`."""

    def __init__(self, graph: Graph, root: Node) -> None:
        self._graph = graph
        self._root = root
        self.nodes: list[Node] = []
        self.constants: dict[str, Weight] = {}

    def fresh_name(self) -> str:
        return self._graph.fresh_name(self._root.writes[0])

    def constant(self, value: Weight | ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = self.fresh_name()
        weight = value if isinstance(value, Weight) else Weight.of(np.array(value, dtype))
        self.constants[name] = weight
        return name

    def ints(self, values: ArrayLike) -> str:
        """An int64 constant, as axes and shapes are."""
        return self.constant(values, np.int64)

    def add(self, op: str | Operator, /, *inputs: str, **attributes: Any) -> str:
        """A node of one output. A name, such as ``flowrt.Attention``, means the newest version."""
        return self.add_many(op, 1, *inputs, **attributes)[0]

    def add_many(
        self, op: str | Operator, count: int, /, *inputs: str, **attributes: Any
    ) -> tuple[str, ...]:
        if isinstance(op, str):
            domain, _, name = op.rpartition(".")
            op = require_operator(name, domain)
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        op.check([bool(value) for value in inputs], list(attributes))
        outputs = tuple(self.fresh_name() for _ in range(count))
        name = self._graph.fresh_name(self._root.name)
        self.nodes.append(Node(name, op, inputs, outputs, attributes, scope=self._root.scope))
        return outputs

    def replace(self, old: Sequence[Node], *results: str, main: str | None = "") -> Replace:
        """Propose that `results` stand for the outputs of the last node of `old`; "" drops one.

        The node that writes `main`, by default the last one added, takes the root's name.
        With None, no node does.
        """
        made = {*self.constants, *(value for node in self.nodes for value in node.writes)}
        renamed: dict[str, str] = {}
        aliases: dict[str, str] = {}
        for output, result in zip(old[-1].outputs, results, strict=True):
            if not output or not result:
                continue
            if result in made and result not in renamed:
                renamed[result] = output
            else:
                aliases[output] = renamed.get(result, result)
        if main == "" and self.nodes:
            main = self.nodes[-1].writes[0]
        new = [
            replace(
                node,
                name=self._root.name if main in node.writes else node.name,
                inputs=tuple(renamed.get(value, value) for value in node.inputs),
                captures=tuple(renamed.get(value, value) for value in node.captures),
                outputs=tuple(renamed.get(value, value) for value in node.outputs),
            )
            for node in self.nodes
        ]
        constants = {renamed.get(name, name): weight for name, weight in self.constants.items()}
        return Replace(old, new, constants, aliases)


def literal(new: Builder, value: float) -> str:
    """A float32 scalar."""
    return new.constant(value, np.float32)


def plus(new: Builder, a: str, b: str) -> str:
    """The sum of two values, either of which may be omitted."""
    return new.add("Add", a, b) if a and b else a or b


def bypass(node: Node, value: str) -> Replace:
    """Propose that the node's first output is just `value`."""
    return Replace([node], aliases={node.outputs[0]: value})
