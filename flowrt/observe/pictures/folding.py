"""Choose which groups of a plan to show open."""

import fnmatch
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from flowrt.errors import InvalidArgument
from flowrt.observe.pictures.group_tree import GroupTree, Item

# A group with less than this share of the weight is opened only on request.
_NEGLIGIBLE = 0.01
# A group with more than this share of its partition is opened even if it repeats another.
_BULK = 0.8
_TINY = 3


def totals(group_tree: GroupTree, by_node: Mapping[str, float]) -> dict[Item, float]:
    """For every item, the sum over the nodes that it holds. A partition may add its own."""
    sums = {item: by_node.get(name, 0.0) for name, item in group_tree.nodes.items()}
    for item in reversed([*group_tree.root.walk()]):
        own = by_node.get(item.name, 0.0) if item.kind == "partition" else 0.0
        sums.setdefault(item, own + sum(sums[child] for child in item.children))
    return sums


def open_within(
    group_tree: GroupTree, most_boxes: int, weights: Mapping[Item, float]
) -> list[Item]:
    """Open partitions, then the heaviest groups, until about `most_boxes` boxes are visible.

    A group like one that is open already stays folded, unless the whole graph fits. The groups
    are given in the order in which they were opened.
    """
    root = group_tree.root
    if root.count <= most_boxes:
        return [item for item in root.walk() if item.children or item is root]
    opened: list[Item] = []
    patterns: set[int] = set()
    order = itertools.count()
    boxes, waiting = 1, [(False, 0.0, next(order), root)]
    while waiting:
        group = heapq.heappop(waiting)[-1]
        # So few boxes say too little of a model, so the next group opens whatever its size.
        fits = 3 * boxes <= most_boxes or boxes + len(group.children) - 1 <= most_boxes
        if opened and not (fits and _is_worth_opening(group, patterns, weights, weights[root])):
            continue
        boxes += len(group.children) - 1
        opened.append(group)
        patterns.add(group.pattern)
        for child in group.children:
            if child.children and child.kind not in ("repeat", "input", "output"):
                rank = (child.kind != "partition", -weights[child], next(order))
                heapq.heappush(waiting, (*rank, child))
    return opened


def _is_worth_opening(
    group: Item, patterns_open: set[int], weights: Mapping[Item, float], whole: float
) -> bool:
    parent = group.parent
    if parent is None or group.kind == "partition":
        return True
    if weights[group] < _NEGLIGIBLE * whole:
        return False
    is_bulk = (
        parent.kind in ("partition", "control", "subgraph")
        and weights[group] > _BULK * weights[parent]
    )
    return is_bulk or group.pattern not in patterns_open or group.count <= _TINY


def open_to_show(group_tree: GroupTree, patterns: Iterable[str]) -> set[Item]:
    """The groups to open to show the nodes that these names, scopes, partitions or globs match."""
    opened: set[Item] = set()
    for pattern in patterns:
        leaves = [*_matching(group_tree, pattern)]
        if not leaves:
            examples = ", ".join(repr(n.name) for n in [*group_tree.nodes.values()][:3])
            raise InvalidArgument(
                f"cannot expand {pattern!r}: it matches no node, scope or partition; "
                f"the plan's nodes have names such as {examples}"
            )
        opened.update(group for leaf in leaves for group in leaf.ancestors())
    return opened


def _matching(group_tree: GroupTree, pattern: str) -> Iterator[Item]:
    glob = re.compile(fnmatch.translate(pattern)).match
    scopes = (pattern.rstrip("/") + "/", pattern + ".")
    for name, leaf in group_tree.nodes.items():
        others = (leaf.node.partition, *leaf.node.origins) if leaf.node else ()
        if any(n == pattern or n.startswith(scopes) or glob(n) for n in (name, leaf.name, *others)):
            yield leaf
