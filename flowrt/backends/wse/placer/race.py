"""Spends a budget of annealing moves on the limits on cycles that look best.

A tight limit saves time, but leaves little room to shorten wires, and may not be reachable at all.
So drafts under several limits are annealed in rounds, after each of which the worse half leaves.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from flowrt.backends.wse.placer.annealer import Draft, Schedule, anneal
from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.limits import Limits
from flowrt.backends.wse.placer.matching import match_layouts, uniform_tasks
from flowrt.backends.wse.placer.problem import Solution
from flowrt.backends.wse.placer.rows import packings
from flowrt.backends.wse.placer.sliding import slide
from flowrt.backends.wse.placer.task import Task
from flowrt.backends.wse.placer.tree import tree_of

_FIELD_SIZES = (12, 6, 3, 2)
_FINALISTS = 6
# At effort 1: steps of work in all, and the most moves for each pair of blocks.
_WORK = 800_000_000
_MOVES_PER_PAIR = 1_000
_WORK_PER_ITEM = 12
# A run that is longer than this gains less than a second run does.
_RUN_PER_PAIR = 400
# Temperatures, as shares of what an average wire costs. Runs take turns with the hot ones.
_HOT, _COLD = (0.5, 1.0, 0.25), 0.03


def race(task: Task, limits: Limits, known: Solution | None, effort: float) -> Solution | None:
    """The best placement found, which is `known` if none is better."""
    field = heapq.nsmallest(_FIELD_SIZES[0], _entrants(task, limits, known), key=_promise)
    legal = [draft for draft in field if not draft.overflow]
    seeds = itertools.count()
    for size in _FIELD_SIZES if field else ():
        field = sorted(field, key=_promise)[:size]
        moves = math.ceil(effort * _budget(field[0].curves) / len(_FIELD_SIZES) / len(field))
        field = [_improve(draft, moves, seeds) for draft in field]
        legal += [draft for draft in field if not draft.overflow]
        field = _share_trees(field)
    distinct = {draft.placement: draft for draft in legal}.values()
    finalists = heapq.nsmallest(_FINALISTS, distinct, key=_promise)
    placements = [_finish(task, draft) for draft in finalists] + ([known] if known else [])
    return min(placements, key=lambda placement: placement.cost, default=None)


def _entrants(task: Task, limits: Limits, known: Solution | None) -> Iterator[Draft]:
    contests = [(task, limits)]
    if known and task.objective.adapter:
        contests += [(narrow, Limits(narrow)) for narrow in uniform_tasks(task, known.cycles)]
    bound, seen = _time_bound(task, known) if known else math.inf, set()
    for variant, its_limits in contests:
        for limit in its_limits.promising(known.cycles if known else None):
            if task.objective.time * limit > bound:
                break
            curves = Curves.of(variant, limit)
            trees = [tree_of(rows, shorten=known is not None) for rows in packings(curves)]
            draft = _best(anneal(curves, tree, Schedule()) for tree in trees)
            if draft and draft.placement not in seen:
                seen.add(draft.placement)
                bound = bound if draft.overflow else min(bound, _time_bound(task, draft.placement))
                yield draft


def _time_bound(task: Task, placement: Solution) -> float:
    """Beyond this cost of time, a rival would have to halve the placement's wire to beat it."""
    return placement.cost - task.objective.wire * placement.wire_length / 2


def _budget(curves: Curves) -> float:
    task = curves.task
    work_per_move = 2 * curves.points + _WORK_PER_ITEM * (len(task) + len(task.wires))
    return min(_WORK / work_per_move, _MOVES_PER_PAIR * len(task) ** 2)


def _improve(draft: Draft, moves: int, seeds: Iterator[int]) -> Draft:
    task = draft.curves.task
    runs = math.ceil(moves / (_RUN_PER_PAIR * len(task) ** 2))
    for seed in itertools.islice(seeds, runs):
        wiring = draft.placement.cost - task.objective.time * draft.placement.cycles
        unit = max(wiring, 0) / max(len(task.wires), 1) or _overflow_price(draft)
        # A short run could not restore the order that great heat destroys.
        patience = min(moves / runs / (_RUN_PER_PAIR * len(task) ** 2), 1) ** 0.25
        hot = unit * patience * _HOT[seed % len(_HOT)]
        schedule = Schedule(moves // runs, hot, unit * _COLD, _overflow_price(draft), seed)
        draft = anneal(draft.curves, draft.tree, schedule) or draft
    return draft


def _share_trees(field: list[Draft]) -> list[Draft]:
    """A tree that is good under one limit is often good under the next."""
    leader = min(field, key=_promise)
    return [
        _best([draft, anneal(draft.curves, leader.tree, Schedule())]) or draft for draft in field
    ]


def _finish(task: Task, draft: Draft) -> Solution:
    placement = draft.placement
    if task.objective.adapter and task.tag_count:
        placement = match_layouts(task, placement, draft.boxes)
    return slide(task, placement)


def _best(drafts: Iterable[Draft | None]) -> Draft | None:
    return min(filter(None, drafts), key=_promise, default=None)


def _promise(draft: Draft) -> float:
    return draft.placement.cost + draft.overflow * _overflow_price(draft)


def _overflow_price(draft: Draft) -> float:
    """A line of cores is worth about its share of the cost, since time goes with area."""
    return (draft.placement.cost or 1.0) / min(draft.curves.task.fabric)
