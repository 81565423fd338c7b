"""From a slicing tree to a floorplan and its cost, in compiled code and whole numbers.

Shape curves combine on the way up the tree. On the way down, each part gets its share of the
room, and takes the shape that is shortest along its joint's axis, which keeps neighbours close.
"""

from typing import NamedTuple

from flowrt.backends.wse.placer.tree import Tree
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Int16s, Int32s, Ints


class Problem(NamedTuple):
    """Sizes, tables and working memory. `annealer.py` fills it, and describes each table."""

    blocks: int
    top: int
    points: int
    wires: int
    tag_count: int
    adapter_price: int
    fabric: Ints
    kind_of: Ints
    ends: Ints
    prices: Ints
    extents: Int16s
    tags: Int32s
    curves: Int16s
    queue: Ints
    stale: Ints
    corners: Ints
    sizes: Ints


@inline
def _table_of(problem: Problem, tree: Tree, block: int) -> int:
    return (2 * problem.kind_of[block] + tree.axis[tree.parent[block]]) * problem.points


@inline
def _curve(problem: Problem, tree: Tree, node: int) -> Int16s:
    """A part's extent along its parent's axis, for each amount of room across it."""
    if node < problem.blocks:
        return problem.extents + _table_of(problem, tree, node)
    return problem.curves + (2 * (node - problem.blocks) + tree.slot[node]) * problem.points


@inline
def mark_changes(problem: Problem, tree: Tree, before: Tree) -> None:
    """Mark the joints whose curves an edit has made stale."""
    for node in range(problem.top):
        parent = tree.parent[node]
        if parent != before.parent[node] or tree.axis[parent] != before.axis[parent]:
            turned = tree.axis[parent] != before.axis[before.parent[node]]
            joint = node if turned and node >= problem.blocks else parent
            while joint != problem.top and not problem.stale[joint]:
                problem.stale[joint] = 1
                joint = tree.parent[joint]


@noinline
def renew_curves(problem: Problem, tree: Tree) -> None:
    queue, count, done = problem.queue, 0, 0
    if problem.stale[tree.first[problem.top]]:
        queue[0], count = tree.first[problem.top], 1
    while done < count:
        for child in (tree.first[queue[done]], tree.second[queue[done]]):
            queue[count] = child
            count += problem.stale[child]
        done += 1
    for index in range(count - 1, -1, -1):
        joint = queue[index]
        problem.stale[joint] = 0
        tree.slot[joint] = 1 - tree.slot[joint]
        _combine(problem, tree, joint)


@inline
def _combine(problem: Problem, tree: Tree, joint: int) -> None:
    one, other = _curve(problem, tree, tree.first[joint]), _curve(problem, tree, tree.second[joint])
    # The mask changes nothing, but tells the compiler that narrow vector lanes will do.
    both, never = _curve(problem, tree, joint), (problem.points - 1) & 0x7FFF
    if tree.axis[joint] == tree.axis[tree.parent[joint]]:
        for room in range(problem.points):
            both[room] = min(one[room] + other[room], never)
        return
    # The parent asks the other way round, so the sum is inverted.
    for room in range(problem.points):
        both[room] = never
    for room in range(never - 1, -1, -1):
        extent = one[room] + other[room]
        if extent >= never:
            break
        both[extent] = room
    least = never
    for room in range(one[never - 1] + other[never - 1], never):
        least = min(least, both[room])
        both[room] = least


@inline
def overflow(problem: Problem, tree: Tree) -> int:
    """By how many cores the floorplan passes the fabric's edge, or -1 if the curves end first."""
    axis = tree.axis[problem.top]
    extent = _curve(problem, tree, tree.first[problem.top])[problem.fabric[1 - axis]]
    return -1 if extent == problem.points - 1 else max(extent - problem.fabric[axis], 0)


@noinline
def share_room(problem: Problem, tree: Tree) -> None:
    """Give each node a box, in `corners` and `sizes`. The tree must be within the curves."""
    corners, sizes, queue = problem.corners, problem.sizes, problem.queue
    root, axis = tree.first[problem.top], tree.axis[problem.top]
    corners[2 * root] = corners[2 * root + 1] = 0
    sizes[2 * root + 1 - axis] = problem.fabric[1 - axis]
    sizes[2 * root + axis] = _curve(problem, tree, root)[problem.fabric[1 - axis]]
    queue[0], count = root, 1
    for index in range(problem.blocks - 1):
        joint = queue[index]
        along, across = tree.axis[joint], 1 - tree.axis[joint]
        room, start = sizes[2 * joint + across], corners[2 * joint + along]
        one, other = tree.first[joint], tree.second[joint]
        sizes[2 * one + along] = _curve(problem, tree, one)[room]
        sizes[2 * other + along] = _curve(problem, tree, other)[room]
        start += (sizes[2 * joint + along] - sizes[2 * one + along] - sizes[2 * other + along]) >> 1
        for child in (one, other):
            corners[2 * child + along] = start
            corners[2 * child + across] = corners[2 * joint + across]
            sizes[2 * child + across] = room
            start += sizes[2 * child + along]
            queue[count] = child
            count += child >= problem.blocks


@noinline
def wiring_cost(problem: Problem, tree: Tree) -> int:
    """What wires and mismatches cost, with each block in the middle of its box."""
    corners, sizes, cost = problem.corners, problem.sizes, 0
    for wire in range(problem.wires):
        source, target = problem.ends[2 * wire], problem.ends[2 * wire + 1]
        for axis in range(2):
            a, b = 2 * source + axis, 2 * target + axis
            cost += problem.prices[wire] * abs(2 * (corners[a] - corners[b]) + sizes[a] - sizes[b])
        if problem.tag_count:
            gives = _tags(problem, tree, source) + problem.tag_count
            takes = _tags(problem, tree, target)
            for position in range(problem.tag_count):
                cost += problem.adapter_price * (gives[position] != takes[position])
    return cost


@inline
def _tags(problem: Problem, tree: Tree, block: int) -> Int32s:
    room = problem.sizes[2 * block + 1 - tree.axis[tree.parent[block]]]
    return problem.tags + 2 * problem.tag_count * (_table_of(problem, tree, block) + room)
