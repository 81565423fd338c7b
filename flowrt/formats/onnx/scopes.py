"""ONNX's nested scopes, flattened to names that are unique across a whole model."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx import AttributeProto

from flowrt.formats.onnx.declarations import text
from flowrt.graph import Graph


class UniqueNames:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._repeats: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}#{self._repeats[wanted]}"
        self._taken.add(name)
        return name


@dataclass
class Scope:
    """A graph being built, and the outer values that it has read so far."""

    graph: Graph
    depth: int = 0
    captured: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    """The name bindings of one graph, or of one inlined call of a function."""

    opsets: Mapping[str, int]
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    """From the model's names to unique ones. A function's omitted input is ``""``."""
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    prefix: str = ""
    """The path of function calls, as a prefix for names. Empty outside functions."""

    def attributes(self, written: Iterable[AttributeProto]) -> dict[str, Argument]:
        """A node's attributes. One that refers to an argument not given is left out."""
        found = {}
        for attribute in written:
            name, reference = text(attribute.name), text(attribute.ref_attr_name)
            if name in found:
                raise ValueError(f"the attribute {name!r} is given twice")
            if name.startswith("__"):  # reserved for tools' own notes
                continue
            if not reference:
                found[name] = Argument(attribute, self)
            elif not self.prefix:
                raise ValueError(f"the attribute {name!r} refers to @{reference} in no function")
            elif reference in self.arguments:
                found[name] = self.arguments[reference]
        return found


@dataclass(frozen=True)
class Argument:
    """An attribute, with the frame in which its subgraph's outer names are resolved."""

    attribute: AttributeProto
    frame: Frame
