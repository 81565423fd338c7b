"""Random edits of a slicing tree, in compiled code. Most bring connected blocks together."""

from flowrt.backends.wse.placer.sizing import State
from flowrt.backends.wse.placer.tree import Tree
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Ints

_LOW_HALF = 0xFFFF_FFFF
# For Marsaglia's multiply-with-carry generator. It never overflows 63 bits, as Numba requires.
_MULTIPLIER = 2_083_801_278


@inline
def random_below(seed: Ints, count: int) -> int:
    """A number from 0 to `count - 1`. The seed must be positive."""
    seed[0] = (seed[0] & _LOW_HALF) * _MULTIPLIER + (seed[0] >> 32)
    return (seed[0] & _LOW_HALF) * count >> 32


@noinline
def mutate(state: State, tree: Tree, seed: Ints) -> None:
    blocks = state.blocks
    choice = random_below(seed, 100)
    if choice < 8:
        _mirror(state, tree, blocks + random_below(seed, blocks - 1), random_below(seed, 2))
    elif choice < 13:
        _reverse(tree, blocks + random_below(seed, blocks - 1))
    elif choice < 17:
        cut = blocks + random_below(seed, blocks)
        tree.axis[cut] = 1 - tree.axis[cut]
    elif choice < 20:
        _transpose(state, tree, blocks + random_below(seed, blocks - 1))
    elif choice < 35:
        _regroup(state, tree, random_below(seed, 2 * blocks - 1))
    else:
        node, other = _related_nodes(state, tree, seed)
        if choice < 50:
            _swap(state, tree, node, other)
        else:
            _relocate(state, tree, node, other, random_below(seed, 2), random_below(seed, 2))


@inline
def _related_nodes(state: State, tree: Tree, seed: Ints) -> tuple[int, int]:
    """Two subtrees: around a wire's ends, around blocks close in the data flow, or at random."""
    choice = random_below(seed, 10)
    one = random_below(seed, state.blocks)
    if choice < 5 and state.wires:
        end = random_below(seed, 2 * state.wires)
        one, other = state.ends[end], state.ends[end ^ 1]
    elif choice < 9:
        other = min(max(one + random_below(seed, 7) - 3, 0), state.blocks - 1)
    else:
        other = random_below(seed, state.blocks)
    return _climb(state, tree, one, seed, 30), _climb(state, tree, other, seed, 55)


@noinline
def _climb(state: State, tree: Tree, node: int, seed: Ints, percent: int) -> int:
    while tree.parent[node] != state.top and random_below(seed, 100) < percent:
        node = tree.parent[node]
    return node


@noinline
def _contains(state: State, tree: Tree, ancestor: int, node: int) -> bool:
    while node != ancestor and node != state.top:
        node = tree.parent[node]
    return node == ancestor


@inline
def _sibling(tree: Tree, node: int) -> int:
    parent = tree.parent[node]
    return tree.first[parent] + tree.second[parent] - node


@noinline
def _replace(tree: Tree, parent: int, old: int, new: int) -> None:
    if tree.first[parent] == old:
        tree.first[parent] = new
    else:
        tree.second[parent] = new
    tree.parent[new] = parent


@inline
def _reverse(tree: Tree, cut: int) -> None:
    tree.first[cut], tree.second[cut] = tree.second[cut], tree.first[cut]


@inline
def _mirror(state: State, tree: Tree, subtree: int, axis: int) -> None:
    for cut in range(state.blocks, state.top):
        if tree.axis[cut] == axis and _contains(state, tree, subtree, cut):
            _reverse(tree, cut)


@inline
def _transpose(state: State, tree: Tree, subtree: int) -> None:
    for cut in range(state.blocks, state.top):
        if _contains(state, tree, subtree, cut):
            tree.axis[cut] = 1 - tree.axis[cut]


@inline
def _swap(state: State, tree: Tree, one: int, other: int) -> None:
    if _contains(state, tree, one, other) or _contains(state, tree, other, one):
        return
    ones, others = tree.parent[one], tree.parent[other]
    if ones == others:
        _reverse(tree, ones)
    else:
        _replace(tree, ones, one, other)
        _replace(tree, others, other, one)


@inline
def _regroup(state: State, tree: Tree, node: int) -> None:
    """(a b) c becomes a (b c). Where both cuts have one axis, no block moves."""
    parent = tree.parent[node]
    if parent == state.top or tree.parent[parent] == state.top:
        return
    uncle = _sibling(tree, parent)
    follows = tree.first[tree.parent[parent]] == uncle
    _relocate(state, tree, node, uncle, tree.axis[parent], int(follows))


@noinline
def _relocate(state: State, tree: Tree, node: int, beside: int, axis: int, after: int) -> None:
    """Detach a subtree and its parent cut node, and reinsert them next to `beside`."""
    if _contains(state, tree, node, beside):
        return
    cut, sibling = tree.parent[node], _sibling(tree, node)
    if beside == cut:
        beside = sibling
    _replace(tree, tree.parent[cut], cut, sibling)
    _replace(tree, tree.parent[beside], beside, cut)
    tree.first[cut], tree.second[cut], tree.axis[cut] = node, beside, axis
    tree.parent[beside] = cut
    if after:
        _reverse(tree, cut)
