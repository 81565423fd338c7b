"""Random edits of a slicing tree, in compiled code. Most bring connected blocks together."""

from flowrt.backends.wse.placer.sizing import Problem
from flowrt.backends.wse.placer.tree import Tree
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Ints

_LOW_HALF = 0xFFFF_FFFF
# For Marsaglia's multiply-with-carry generator. It never overflows 63 bits, as Numba requires.
_MULTIPLIER = 2_083_801_278


@inline
def draw(seed: Ints, count: int) -> int:
    """A number from 0 to `count - 1`. The seed must be positive."""
    seed[0] = (seed[0] & _LOW_HALF) * _MULTIPLIER + (seed[0] >> 32)
    return (seed[0] & _LOW_HALF) * count >> 32


@noinline
def mutate(problem: Problem, tree: Tree, seed: Ints) -> None:
    blocks = problem.blocks
    choice = draw(seed, 100)
    if choice < 8:
        _mirror(problem, tree, blocks + draw(seed, blocks - 1), draw(seed, 2))
    elif choice < 13:
        _reverse(tree, blocks + draw(seed, blocks - 1))
    elif choice < 17:
        joint = blocks + draw(seed, blocks)
        tree.axis[joint] = 1 - tree.axis[joint]
    elif choice < 20:
        _transpose(problem, tree, blocks + draw(seed, blocks - 1))
    elif choice < 35:
        _regroup(problem, tree, draw(seed, 2 * blocks - 1))
    else:
        node, other = _related_nodes(problem, tree, seed)
        if choice < 50:
            _swap(problem, tree, node, other)
        else:
            _relocate(problem, tree, node, other, draw(seed, 2), draw(seed, 2))


@inline
def _related_nodes(problem: Problem, tree: Tree, seed: Ints) -> tuple[int, int]:
    """Parts that hold the ends of a wire, or blocks near in the flow, or any two."""
    choice = draw(seed, 10)
    one = draw(seed, problem.blocks)
    if choice < 5 and problem.wires:
        end = draw(seed, 2 * problem.wires)
        one, other = problem.ends[end], problem.ends[end ^ 1]
    elif choice < 9:
        other = min(max(one + draw(seed, 7) - 3, 0), problem.blocks - 1)
    else:
        other = draw(seed, problem.blocks)
    return _climb(problem, tree, one, seed, 30), _climb(problem, tree, other, seed, 55)


@noinline
def _climb(problem: Problem, tree: Tree, node: int, seed: Ints, percent: int) -> int:
    while tree.parent[node] != problem.top and draw(seed, 100) < percent:
        node = tree.parent[node]
    return node


@noinline
def _holds(problem: Problem, tree: Tree, ancestor: int, node: int) -> bool:
    while node != ancestor and node != problem.top:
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
def _reverse(tree: Tree, joint: int) -> None:
    tree.first[joint], tree.second[joint] = tree.second[joint], tree.first[joint]


@inline
def _mirror(problem: Problem, tree: Tree, part: int, axis: int) -> None:
    for joint in range(problem.blocks, problem.top):
        if tree.axis[joint] == axis and _holds(problem, tree, part, joint):
            _reverse(tree, joint)


@inline
def _transpose(problem: Problem, tree: Tree, part: int) -> None:
    for joint in range(problem.blocks, problem.top):
        if _holds(problem, tree, part, joint):
            tree.axis[joint] = 1 - tree.axis[joint]


@inline
def _swap(problem: Problem, tree: Tree, one: int, other: int) -> None:
    if _holds(problem, tree, one, other) or _holds(problem, tree, other, one):
        return
    ones, others = tree.parent[one], tree.parent[other]
    if ones == others:
        _reverse(tree, ones)
    else:
        _replace(tree, ones, one, other)
        _replace(tree, others, other, one)


@inline
def _regroup(problem: Problem, tree: Tree, node: int) -> None:
    """(a b) c becomes a (b c). Where both joints have one axis, no block moves."""
    parent = tree.parent[node]
    if parent == problem.top or tree.parent[parent] == problem.top:
        return
    uncle = _sibling(tree, parent)
    follows = tree.first[tree.parent[parent]] == uncle
    _relocate(problem, tree, node, uncle, tree.axis[parent], int(follows))


@noinline
def _relocate(problem: Problem, tree: Tree, node: int, beside: int, axis: int, after: int) -> None:
    """Cut a part out with its joint, and use that joint to set it beside another."""
    if _holds(problem, tree, node, beside):
        return
    joint, sibling = tree.parent[node], _sibling(tree, node)
    if beside == joint:
        beside = sibling
    _replace(tree, tree.parent[joint], joint, sibling)
    _replace(tree, tree.parent[beside], beside, joint)
    tree.first[joint], tree.second[joint], tree.axis[joint] = node, beside, axis
    tree.parent[beside] = joint
    if after:
        _reverse(tree, joint)
