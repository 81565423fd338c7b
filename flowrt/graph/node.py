"""A graph node: an operator with its inputs, outputs, attributes and subgraphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from flowrt_kernels.registry import Operator

if TYPE_CHECKING:
    from flowrt.graph.graph import Graph


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """Immutable, and equal only to itself. An omitted optional input or output is ``""``."""

    name: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Plain Python: int, float, str, arrays, and tuples of those."""
    subgraphs: Mapping[str, Graph] = field(default_factory=dict)
    captures: tuple[str, ...] = ()
    """Outer values that the subgraphs read, matched by position to each one's `captures`."""
    origins: tuple[str, ...] = ()
    """The names of the original model's nodes that were rewritten into this one."""
    position: int = 0
    """Breaks ties in topological order, so that the model's own order survives rewrites."""
    scope: str = ""
    """The module that it came from, as in ``/encoder/layer.0``, if its name does not say."""

    @property
    def path(self) -> str:
        """What people see it as: its name, within its scope. PyTorch starts names with `node_`."""
        return f"{self.scope}/{self.name.removeprefix('node_')}" if self.scope else self.name

    @property
    def aliases(self) -> tuple[str, ...]:
        """What a pattern may match: its name, its path, and that path as PyTorch would write it."""
        if not self.scope:
            return (self.name,)
        return self.name, self.path, self.path[1:].replace("/", ".")

    @property
    def op(self) -> str:
        """``Conv``, or ``com.microsoft.Gelu`` outside the default domain."""
        return self.operator.qualified_name

    @property
    def reads(self) -> tuple[str, ...]:
        values = self.inputs + self.captures
        return tuple(filter(None, values)) if "" in values else values

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(filter(None, self.outputs)) if "" in self.outputs else self.outputs

    @property
    def pure(self) -> bool:
        return self.operator.pure and all(
            node.pure for body in self.subgraphs.values() for node in body
        )

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str) -> Any:
        """The attribute's value, or the operator's default."""
        return self.attributes[name] if name in self.attributes else self.operator.defaults[name]

    def reading(self, renamed: Mapping[str, str]) -> Node:
        """A copy of this node with its inputs and captures renamed."""
        return replace(
            self,
            inputs=tuple(renamed.get(value, value) for value in self.inputs),
            captures=tuple(renamed.get(value, value) for value in self.captures),
        )

    def __repr__(self) -> str:
        return f"node {self.name!r} ({self.op})"
