"""Simulated annealing of a slicing tree, in compiled code.

The tree may overflow the fabric at a price, which rises as the temperature falls.
"""

from flowrt.backends.wse.placer.moves import mutate, random_below
from flowrt.backends.wse.placer.sizing import (
    State,
    mark_changes,
    overflow,
    share_room,
    update_curves,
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
    state = _unpack(record)
    temperatures, prices, samples = plan, plan + STAGES, plan + 2 * STAGES
    nodes = state.top + 1
    size, saved = 4 * FIELDS * nodes, work + FIELDS * nodes
    tree, before = view(work, nodes), view(saved, nodes)
    copy_bytes(best, work, size)
    excess = _rebuild(state, tree)
    if excess < 0:
        return excess
    cost = wiring_cost(state, tree)
    least_excess, least_cost = excess, cost
    copy_bytes(work, saved, size)
    for step in range(STAGES * moves):
        stage = step // moves
        tolerance = temperatures[stage] * samples[random_below(seed, SAMPLES)] >> 10
        mutate(state, tree, seed)
        mark_changes(state, tree, before)
        allowed = cost + prices[stage] * excess + tolerance
        new_excess, new_cost = _attempt(state, tree, prices[stage], allowed)
        if new_excess < 0:
            copy_bytes(saved, work, size)
            continue
        excess, cost = new_excess, new_cost
        copy_bytes(work, saved, size)
        if excess < least_excess or (excess == least_excess and cost < least_cost):
            least_excess, least_cost = excess, cost
            copy_bytes(work, best, size)
    return _rebuild(state, view(best, nodes))


@inline
def _attempt(state: State, tree: Tree, price: int, allowed: int) -> tuple[int, int]:
    """The overflow and the cost of wiring. The overflow is -1 if they come to more than allowed."""
    update_curves(state, tree)
    excess = overflow(state, tree)
    if excess < 0 or price * excess > allowed:
        return -1, 0
    share_room(state, tree)
    cost = wiring_cost(state, tree)
    return (excess if cost + price * excess <= allowed else -1), cost


@noinline
def _rebuild(state: State, tree: Tree) -> int:
    for cut in range(state.blocks, state.top):
        state.stale[cut] = 1
    update_curves(state, tree)
    excess = overflow(state, tree)
    if excess >= 0:
        share_room(state, tree)
    return excess


@inline
def _unpack(words: Ints) -> State:
    # fmt: off
    return State(
        words[0], words[1], words[2], words[3], words[4], words[5],
        Ints(words[6]), Ints(words[7]), Ints(words[8]), Ints(words[9]),
        Int16s(words[10]), Int32s(words[11]), Int16s(words[12]),
        Ints(words[13]), Ints(words[14]), Ints(words[15]), Ints(words[16]),
    )
    # fmt: on
