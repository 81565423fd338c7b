"""From a slicing tree to a floorplan and its cost, in compiled code and whole numbers.

Shape curves are combined bottom-up. Then, top-down, each subtree gets its share of the room and
takes the shape that is shortest along its parent's axis, which keeps neighbours close.
"""

from typing import NamedTuple

from flowrt.backends.wse.placer.tree import Tree
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Int16s, Int32s, Ints


class State(NamedTuple):
    """Sizes, tables and working memory. `annealer._state` fills it."""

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
def _table_of(state: State, tree: Tree, block: int) -> int:
    return (2 * state.kind_of[block] + tree.axis[tree.parent[block]]) * state.points


@inline
def _curve(state: State, tree: Tree, node: int) -> Int16s:
    """A subtree's extent along its parent's axis, for each amount of room across it."""
    if node < state.blocks:
        return state.extents + _table_of(state, tree, node)
    return state.curves + (2 * (node - state.blocks) + tree.slot[node]) * state.points


@inline
def mark_changes(state: State, tree: Tree, before: Tree) -> None:
    """Mark the cuts whose curves an edit has made stale."""
    for node in range(state.top):
        parent = tree.parent[node]
        if parent != before.parent[node] or tree.axis[parent] != before.axis[parent]:
            turned = tree.axis[parent] != before.axis[before.parent[node]]
            cut = node if turned and node >= state.blocks else parent
            while cut != state.top and not state.stale[cut]:
                state.stale[cut] = 1
                cut = tree.parent[cut]


@noinline
def update_curves(state: State, tree: Tree) -> None:
    queue, count, done = state.queue, 0, 0
    if state.stale[tree.first[state.top]]:
        queue[0], count = tree.first[state.top], 1
    while done < count:
        for child in (tree.first[queue[done]], tree.second[queue[done]]):
            queue[count] = child
            count += state.stale[child]
        done += 1
    for index in range(count - 1, -1, -1):
        cut = queue[index]
        state.stale[cut] = 0
        tree.slot[cut] = 1 - tree.slot[cut]
        _combine(state, tree, cut)


@inline
def _combine(state: State, tree: Tree, cut: int) -> None:
    one, other = _curve(state, tree, tree.first[cut]), _curve(state, tree, tree.second[cut])
    # The mask changes nothing, but tells the compiler that narrow vector lanes will do.
    both, no_fit = _curve(state, tree, cut), (state.points - 1) & 0x7FFF
    if tree.axis[cut] == tree.axis[tree.parent[cut]]:
        for room in range(state.points):
            both[room] = min(one[room] + other[room], no_fit)
        return
    # The parent cuts along the other axis, so it needs the inverse function of the sum.
    for room in range(state.points):
        both[room] = no_fit
    for room in range(no_fit - 1, -1, -1):
        extent = one[room] + other[room]
        if extent >= no_fit:
            break
        both[extent] = room
    least = no_fit
    for room in range(one[no_fit - 1] + other[no_fit - 1], no_fit):
        least = min(least, both[room])
        both[room] = least


@inline
def overflow(state: State, tree: Tree) -> int:
    """How many cores the floorplan extends past the fabric, or -1 if beyond the curves' range."""
    axis = tree.axis[state.top]
    extent = _curve(state, tree, tree.first[state.top])[state.fabric[1 - axis]]
    return -1 if extent == state.points - 1 else max(extent - state.fabric[axis], 0)


@noinline
def share_room(state: State, tree: Tree) -> None:
    """Give each node a box, in `corners` and `sizes`. The tree must be within the curves."""
    corners, sizes, queue = state.corners, state.sizes, state.queue
    root, axis = tree.first[state.top], tree.axis[state.top]
    corners[2 * root] = corners[2 * root + 1] = 0
    sizes[2 * root + 1 - axis] = state.fabric[1 - axis]
    sizes[2 * root + axis] = _curve(state, tree, root)[state.fabric[1 - axis]]
    queue[0], count = root, 1
    for index in range(state.blocks - 1):
        cut = queue[index]
        along, across = tree.axis[cut], 1 - tree.axis[cut]
        room, start = sizes[2 * cut + across], corners[2 * cut + along]
        one, other = tree.first[cut], tree.second[cut]
        sizes[2 * one + along] = _curve(state, tree, one)[room]
        sizes[2 * other + along] = _curve(state, tree, other)[room]
        start += (sizes[2 * cut + along] - sizes[2 * one + along] - sizes[2 * other + along]) >> 1
        for child in (one, other):
            corners[2 * child + along] = start
            corners[2 * child + across] = corners[2 * cut + across]
            sizes[2 * child + across] = room
            start += sizes[2 * child + along]
            queue[count] = child
            count += child >= state.blocks


@noinline
def wiring_cost(state: State, tree: Tree) -> int:
    """What wires and mismatches cost, with each block in the middle of its box."""
    corners, sizes, cost = state.corners, state.sizes, 0
    for wire in range(state.wires):
        source, target = state.ends[2 * wire], state.ends[2 * wire + 1]
        for axis in range(2):
            a, b = 2 * source + axis, 2 * target + axis
            cost += state.prices[wire] * abs(2 * (corners[a] - corners[b]) + sizes[a] - sizes[b])
        if state.tag_count:
            gives = _tags(state, tree, source) + state.tag_count
            takes = _tags(state, tree, target)
            for position in range(state.tag_count):
                cost += state.adapter_price * (gives[position] != takes[position])
    return cost


@inline
def _tags(state: State, tree: Tree, block: int) -> Int32s:
    room = state.sizes[2 * block + 1 - tree.axis[tree.parent[block]]]
    return state.tags + 2 * state.tag_count * (_table_of(state, tree, block) + room)
