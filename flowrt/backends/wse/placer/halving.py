"""Divides the annealing moves among several limits on cycles, by successive halving.

A tight limit gives a fast pipeline, but leaves little room to shorten wires and may be infeasible.
So one trial for each limit is annealed in rounds, and each round drops the worse half.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from flowrt.backends.wse.placer.annealer import Schedule, Trial, anneal
from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.interface import Solution
from flowrt.backends.wse.placer.limits import Limits
from flowrt.backends.wse.placer.matching import match_layouts, uniform_problems
from flowrt.backends.wse.placer.problem import Problem
from flowrt.backends.wse.placer.rows import packings
from flowrt.backends.wse.placer.sliding import slide
from flowrt.backends.wse.placer.tree import tree_of

_TRIALS_BY_ROUND = (12, 6, 3, 2)
_TRIALS_REFINED = 6
# At effort 1: steps of work in all, and the most moves for each pair of blocks.
_WORK = 800_000_000
_MOVES_PER_PAIR = 1_000
_WORK_PER_ITEM = 12
# Beyond this many moves for each pair of blocks, a restart gains more than a longer run.
_RUN_PER_PAIR = 400
# Temperatures, relative to the cost of an average wire. Runs cycle through the starting ones.
_HOT, _COLD = (0.5, 1.0, 0.25), 0.03


def successive_halving(
    problem: Problem, limits: Limits, known: Solution | None, effort: float
) -> Solution | None:
    """The best placement found, which is `known` if none is better."""
    initial = _initial_trials(problem, limits, known)
    trials = heapq.nsmallest(_TRIALS_BY_ROUND[0], initial, key=_penalized_cost)
    legal = [trial for trial in trials if not trial.overflow]
    seeds = itertools.count()
    for size in _TRIALS_BY_ROUND if trials else ():
        trials = sorted(trials, key=_penalized_cost)[:size]
        moves = math.ceil(effort * _budget(trials[0].curves) / len(_TRIALS_BY_ROUND) / len(trials))
        trials = [_improve(trial, moves, seeds) for trial in trials]
        legal += [trial for trial in trials if not trial.overflow]
        trials = _share_best_tree(trials)
    distinct = {trial.placement: trial for trial in legal}.values()
    best = heapq.nsmallest(_TRIALS_REFINED, distinct, key=_penalized_cost)
    placements = [_refine(problem, trial) for trial in best] + ([known] if known else [])
    return min(placements, key=lambda placement: placement.cost, default=None)


def _initial_trials(problem: Problem, limits: Limits, known: Solution | None) -> Iterator[Trial]:
    variants = [(problem, limits)]
    if known and problem.objective.adapter:
        variants += [(narrow, Limits(narrow)) for narrow in uniform_problems(problem, known.cycles)]
    bound, seen = _time_bound(problem, known) if known else math.inf, set()
    for variant, its_limits in variants:
        for limit in its_limits.promising(known.cycles if known else None):
            if problem.objective.time * limit > bound:
                break
            curves = Curves.of(variant, limit)
            trees = [tree_of(rows, shorten=known is not None) for rows in packings(curves)]
            trial = _best(anneal(curves, tree, Schedule()) for tree in trees)
            if trial and trial.placement not in seen:
                seen.add(trial.placement)
                if not trial.overflow:
                    bound = min(bound, _time_bound(problem, trial.placement))
                yield trial


def _time_bound(problem: Problem, placement: Solution) -> float:
    """A trial whose time costs more than this would need half the wire length to be better."""
    return placement.cost - problem.objective.wire * placement.wire_length / 2


def _budget(curves: Curves) -> float:
    problem = curves.problem
    work_per_move = 2 * curves.points + _WORK_PER_ITEM * (len(problem) + len(problem.wires))
    return min(_WORK / work_per_move, _MOVES_PER_PAIR * len(problem) ** 2)


def _improve(trial: Trial, moves: int, seeds: Iterator[int]) -> Trial:
    problem = trial.curves.problem
    runs = math.ceil(moves / (_RUN_PER_PAIR * len(problem) ** 2))
    for seed in itertools.islice(seeds, runs):
        wiring = trial.placement.cost - problem.objective.time * trial.placement.cycles
        unit = max(wiring, 0) / max(len(problem.wires), 1) or _overflow_price(trial)
        # A short run starts cooler, since it has too few moves to recover from a hot start.
        heat = min(moves / runs / (_RUN_PER_PAIR * len(problem) ** 2), 1) ** 0.25
        hot = unit * heat * _HOT[seed % len(_HOT)]
        schedule = Schedule(moves // runs, hot, unit * _COLD, _overflow_price(trial), seed)
        trial = anneal(trial.curves, trial.tree, schedule) or trial
    return trial


def _share_best_tree(trials: list[Trial]) -> list[Trial]:
    """Try the best trial's tree under the other limits, where it is often good too."""
    tree = min(trials, key=_penalized_cost).tree
    return [_best([trial, anneal(trial.curves, tree, Schedule())]) or trial for trial in trials]


def _refine(problem: Problem, trial: Trial) -> Solution:
    placement = trial.placement
    if problem.objective.adapter and problem.tag_count:
        placement = match_layouts(problem, placement, trial.boxes)
    return slide(problem, placement)


def _best(trials: Iterable[Trial | None]) -> Trial | None:
    return min(filter(None, trials), key=_penalized_cost, default=None)


def _penalized_cost(trial: Trial) -> float:
    return trial.placement.cost + trial.overflow * _overflow_price(trial)


def _overflow_price(trial: Trial) -> float:
    """The cost of one row of cores. Time is roughly inverse to area, so cost is spread evenly."""
    return (trial.placement.cost or 1.0) / min(trial.curves.problem.fabric)
