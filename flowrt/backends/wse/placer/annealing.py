"""Simulated annealing of a slicing tree, in compiled code.

The tree may overflow the fabric at a price, which rises as the temperature falls.
"""

from flowrt.backends.wse.placer.moves import draw, mutate
from flowrt.backends.wse.placer.sizing import (
    Problem,
    mark_changes,
    overflow,
    renew_curves,
    share_room,
    wiring_cost,
)
from flowrt.backends.wse.placer.tree import FIELDS, Tree, view
from flowrt_kernels.simd.compiler.kernel import inline, noinline, routine
from flowrt_kernels.simd.compiler.language import Int16s, Int32s, Ints, copy_bytes

STAGES = 256
SAMPLES = 1024


@routine
def anneal(record: Ints, best: Int32s, work: Int32s, plan: Ints, seed: Ints, moves: int) -> int:
    """Replace `best` by the best tree that `STAGES * moves` moves find, and lay it out.

    `plan` has each stage's temperature, then each stage's price of a core of overflow, then
    samples of the exponential distribution in 1024ths. Returns the overflow, as `overflow` does.
    """
    problem = _unpack(record)
    temperatures, prices, samples = plan, plan + STAGES, plan + 2 * STAGES
    nodes = problem.top + 1
    size, saved = 4 * FIELDS * nodes, work + FIELDS * nodes
    tree, before = view(work, nodes), view(saved, nodes)
    copy_bytes(best, work, size)
    excess = _rebuild(problem, tree)
    if excess < 0:
        return excess
    cost = wiring_cost(problem, tree)
    least_excess, least_cost = excess, cost
    copy_bytes(work, saved, size)
    for step in range(STAGES * moves):
        stage = step // moves
        tolerance = temperatures[stage] * samples[draw(seed, SAMPLES)] >> 10
        mutate(problem, tree, seed)
        mark_changes(problem, tree, before)
        allowed = cost + prices[stage] * excess + tolerance
        new_excess, new_cost = _attempt(problem, tree, prices[stage], allowed)
        if new_excess < 0:
            copy_bytes(saved, work, size)
            continue
        excess, cost = new_excess, new_cost
        copy_bytes(work, saved, size)
        if excess < least_excess or (excess == least_excess and cost < least_cost):
            least_excess, least_cost = excess, cost
            copy_bytes(work, best, size)
    return _rebuild(problem, view(best, nodes))


@inline
def _attempt(problem: Problem, tree: Tree, price: int, allowed: int) -> tuple[int, int]:
    """The overflow and the cost of wiring. The overflow is -1 if they come to more than allowed."""
    renew_curves(problem, tree)
    excess = overflow(problem, tree)
    if excess < 0 or price * excess > allowed:
        return -1, 0
    share_room(problem, tree)
    cost = wiring_cost(problem, tree)
    return (excess if cost + price * excess <= allowed else -1), cost


@noinline
def _rebuild(problem: Problem, tree: Tree) -> int:
    for joint in range(problem.blocks, problem.top):
        problem.stale[joint] = 1
    renew_curves(problem, tree)
    excess = overflow(problem, tree)
    if excess >= 0:
        share_room(problem, tree)
    return excess


@inline
def _unpack(words: Ints) -> Problem:
    # fmt: off
    return Problem(
        words[0], words[1], words[2], words[3], words[4], words[5],
        Ints(words[6]), Ints(words[7]), Ints(words[8]), Ints(words[9]),
        Int16s(words[10]), Int32s(words[11]), Int16s(words[12]),
        Ints(words[13]), Ints(words[14]), Ints(words[15]), Ints(words[16]),
    )
    # fmt: on
