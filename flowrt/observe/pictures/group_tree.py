"""A plan's nodes as a tree of groups that fold: partitions, scopes, subgraphs and repeats.

No group has more than `_MOST_CHILDREN` children, so opening one is cheap however large the
graph is. The picture and the report both draw this tree.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from flowrt.display.names import split_scopes
from flowrt.observe.pictures.repeats import stretches
from flowrt.observe.plans.nodes import PlanNode, walk

_Leaf = Literal["node", "transfer", "input", "output"]
Kind = _Leaf | Literal["partition", "scope", "control", "subgraph", "block", "repeat", "range"]

_MOST_CHILDREN = 32
_FEWEST_IN_RANGE = 8
# Folding fewer nodes than this hides more than it saves.
_FEWEST_REPEATED = 8
_MOST_LOOSE_ENDS = 6


@dataclass(eq=False, slots=True)
class Item:
    kind: Kind
    name: str
    """A node's or a scope's whole path."""
    label: str
    """The part of its name that distinguishes it from its siblings."""
    detail: str = ""
    """A node's operator, or the type of an input or output."""
    device: str = ""
    """Empty for a group that spans several."""
    children: list[Item] = field(default_factory=list)
    parent: Item | None = None
    count: int = 1
    """How many leaves it holds."""
    pattern: int = 0
    """Equal for items that hold the same operators in the same order."""
    node: PlanNode | None = None

    def walk(self) -> Iterator[Item]:
        """This item and its descendants, in preorder."""
        pending = [self]
        while pending:
            item = pending.pop()
            yield item
            pending += reversed(item.children)

    def ancestors(self) -> Iterator[Item]:
        item = self.parent
        while item is not None:
            yield item
            item = item.parent


class GroupTree:
    def __init__(self, nodes: Sequence[PlanNode]) -> None:
        self.nodes: dict[str, Item] = {}
        """The leaves, by their names in the plan."""
        self.edges: list[tuple[Item, Item, dict[str, str]]] = []
        """Between leaves, with the type of each value carried."""
        self._patterns: dict[object, int] = {}
        tasks = self._tasks(nodes)
        inputs, outputs = self._ends("input", nodes), self._ends("output", nodes)
        self.root = self._group("range", "", "", [*inputs, *self._ranges(tasks), *outputs])
        self.flops = {node.name: node.flops for node in walk(nodes)}
        for node in walk(nodes):
            for source, values in node.sources.items():
                self.edges.append((self.nodes[source.name], self.nodes[node.name], values))

    def _tasks(self, nodes: Sequence[PlanNode]) -> list[Item]:
        members = defaultdict(list)
        for node in nodes:
            members[node.partition].append(node)
        return [
            self._leaf(held[0]) if held[0].source else self._holder("partition", task, task, held)
            for task, held in members.items()
        ]

    def _holder(self, kind: Kind, name: str, label: str, nodes: Sequence[PlanNode]) -> Item:
        paths = [(split_scopes(node.path), self._with_bodies(node)) for node in nodes]
        return self._group(kind, name, label, self._by_scope(paths, 0))

    def _leaf(self, node: PlanNode) -> Item:
        op = node.op.removeprefix("flowrt.")
        leaf = Item(
            "transfer" if node.source else "node", node.path, node.path, op, node.device, node=node
        )
        leaf.pattern, self.nodes[node.name] = self._pattern(op), leaf
        return leaf

    def _with_bodies(self, node: PlanNode) -> Item:
        """An If, Loop or Scan is a group of its subgraphs and itself."""
        if not any(node.bodies.values()):
            return self._leaf(node)
        bodies = [
            self._holder("subgraph", f"{node.path} {key}", key, body)
            for key, body in node.bodies.items()
            if body
        ]
        leaf = self._leaf(node)
        leaf.label = leaf.detail
        return self._group("control", node.path, node.path, [*bodies, leaf])

    def _by_scope(self, paths: Sequence[tuple[list[str], Item]], depth: int) -> list[Item]:
        """The children of a scope. A scope with one child is skipped, and joins its label."""
        scopes: dict[object, list[tuple[list[str], Item]]] = defaultdict(list)
        for parts, leaf in paths:
            scopes[parts[depth] if depth < len(parts) - 1 else leaf].append((parts, leaf))
        children = []
        for members in scopes.values():
            parts, item = members[0]
            if len(members) > 1:
                end = _shared_depth([parts for parts, _ in members])
                path, label = "".join(parts[:end]), "".join(parts[depth:end])
                item = self._group("scope", path, _trimmed(label), self._by_scope(members, end))
            else:
                item.label = _trimmed("".join(parts[depth:]))
            children.append(item)
        return self._ranges(self._fold_repeats(children))

    def _fold_repeats(self, items: list[Item]) -> list[Item]:
        """The first of some repeated blocks stays in view, and the others become one group."""
        folded: list[Item] = []
        for start, period, times in stretches([item.pattern for item in items]):
            stretch = items[start : start + period * times]
            if times == 1 or sum(item.count for item in stretch[period:]) < _FEWEST_REPEATED:
                folded += stretch
                continue
            first, *others = (
                self._span("block", self._ranges(stretch[at : at + period]))
                for at in range(0, len(stretch), period)
            )
            repeat = self._span("repeat", self._ranges(others))
            repeat.detail = f"{len(others):,} more like {first.label}"
            folded += [first, repeat]
        return folded

    def _ranges(self, items: list[Item]) -> list[Item]:
        while len(items) > _MOST_CHILDREN:
            size = min(_MOST_CHILDREN, max(_FEWEST_IN_RANGE, math.isqrt(len(items))))
            starts = range(0, len(items), size)
            items = [self._span("range", items[at : at + size]) for at in starts]
        return items

    def _ends(self, kind: Literal["input", "output"], nodes: Sequence[PlanNode]) -> list[Item]:
        ends: dict[str, Item] = {}
        for node in nodes:
            for value, spec in (node.inputs if kind == "input" else node.outputs).items():
                end = ends.setdefault(value, Item(kind, value, value, spec))
                leaf = self.nodes[node.name]
                self.edges.append((end, leaf, {}) if kind == "input" else (leaf, end, {}))
        if len(ends) <= _MOST_LOOSE_ENDS:
            return [*ends.values()]
        return [self._group(kind, f"{kind}s", f"{kind}s", self._ranges([*ends.values()]))]

    def _span(self, kind: Kind, items: list[Item]) -> Item:
        if len(items) == 1:
            return items[0]
        label = f"{_outermost(items[0], 0).label} … {_outermost(items[-1], -1).label}"
        return self._group(kind, label, label, items)

    def _group(self, kind: Kind, name: str, label: str, children: list[Item]) -> Item:
        devices = {child.device for child in children}
        group = Item(kind, name, label, device=devices.pop() if len(devices) == 1 else "")
        group.children, group.count = children, sum(child.count for child in children)
        group.pattern = self._pattern(tuple(child.pattern for child in children))
        for child in children:
            child.parent = group
        return group

    def _pattern(self, content: object) -> int:
        return self._patterns.setdefault(content, len(self._patterns) + 1)


def _shared_depth(paths: Sequence[list[str]]) -> int:
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _trimmed(label: str) -> str:
    return label.lstrip("/.") or label


def _outermost(item: Item, side: int) -> Item:
    """The first or last item inside a span that has a name of its own."""
    while item.kind in ("block", "repeat", "range"):
        item = item.children[side]
    return item
