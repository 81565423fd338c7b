"""Prepares the tables that compiled annealing reads, and turns its result into a placement."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.placer import annealing
from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.interface import PlacedBlock, Solution
from flowrt.backends.wse.placer.shape_table import Integers
from flowrt.backends.wse.placer.sizing import State
from flowrt.backends.wse.placer.tree import Table
from flowrt_kernels.dtypes import Array

# Costs are integers, so that all machines decide alike. The worst wiring is scaled to this.
_FULL_SCALE = 2.0**40
_QUANTILES = (np.arange(annealing.SAMPLES) + 0.5) / annealing.SAMPLES
_EXPONENTIAL = np.rint(-1024 * np.log(_QUANTILES))
# Overflow starts cheap, so that a tree can keep its short wires while it searches for a fit.
_PRICE_RAMP = np.geomspace(0.15, 3, annealing.STAGES)


class Trial(NamedTuple):
    """A tree, sized under one limit on cycles. Its placement is legal only if `overflow` is 0.

    `boxes` has the x, y, width and height of the room that each block was given.
    """

    curves: Curves
    tree: Table
    overflow: int
    placement: Solution
    boxes: Integers


class Schedule(NamedTuple):
    """Temperatures and the price of a core of overflow are in the objective's units."""

    moves: int = 0
    hot: float = 1.0
    cold: float = 1.0
    overflow_price: float = 1.0
    seed: int = 0


def anneal(curves: Curves, start: Table, schedule: Schedule) -> Trial | None:
    """The best tree found, or None if `start` overflows the fabric beyond the curves' range."""
    problem, tree = curves.problem, start.copy()
    scale = _FULL_SCALE / _worst_wiring(curves)
    fields = _state(curves, scale)
    record = np.array([_word(fields[name]) for name in State._fields], np.uint64)
    work, plan = np.empty((2, *tree.shape), np.int32), _plan(schedule, scale)
    seed, moves = np.array([schedule.seed + 1], np.int64), -(-schedule.moves // annealing.STAGES)
    arrays: list[Array] = [record, tree, work, plan, seed]
    overflow = annealing.anneal.call(*map(_word, arrays), moves)
    if overflow < 0:
        return None
    boxes = np.hstack([fields["corners"], fields["sizes"]])[: len(problem)]
    placement = problem.evaluate(_placed_blocks(curves, tree, boxes))
    return Trial(curves, tree, overflow, placement, boxes)


def _plan(schedule: Schedule, scale: float) -> Integers:
    temperatures = np.geomspace(schedule.hot, schedule.cold, annealing.STAGES)
    scaled = scale * np.concatenate([temperatures, schedule.overflow_price * _PRICE_RAMP])
    return np.concatenate([scaled.clip(1, _FULL_SCALE), _EXPONENTIAL]).astype(np.int64)


def _word(value: np.ndarray | int) -> int:
    return value.ctypes.data if isinstance(value, np.ndarray) else value


def _worst_wiring(curves: Curves) -> float:
    problem = curves.problem
    length = sum(problem.fabric) * sum(wire.weight for wire in problem.wires)
    return problem.objective.wire * length + problem.objective.adapter * len(problem.wires) or 1.0


def _state(curves: Curves, scale: float) -> dict[str, np.ndarray | int]:
    problem, nodes = curves.problem, 2 * len(curves.problem)
    weights = np.array([wire.weight for wire in problem.wires])
    return {
        "blocks": len(problem),
        "top": nodes - 1,
        "points": curves.points,
        "wires": len(problem.wires),
        "tag_count": curves.tags.shape[-1],
        "adapter_price": round(scale * problem.objective.adapter) if problem.wires else 0,
        "fabric": np.array(problem.fabric, np.int64),
        "kind_of": np.array(problem.kind_of, np.int64),
        "ends": np.array([(wire.source, wire.target) for wire in problem.wires], np.int64),
        # For half a core of length, since a centre may lie between two cores.
        "prices": np.rint(weights * problem.objective.wire * scale / 2).astype(np.int64),
        "extents": curves.extent,
        "tags": curves.tags,
        "curves": np.empty((len(problem), 2, curves.points), np.int16),
        "queue": np.empty(nodes, np.int64),
        "stale": np.zeros(nodes, np.int64),
        "corners": np.empty((nodes, 2), np.int64),
        "sizes": np.empty((nodes, 2), np.int64),
    }


def _placed_blocks(curves: Curves, tree: Table, boxes: Integers) -> list[PlacedBlock]:
    _, _, parent, axes, _ = tree
    placed = []
    for block, number in enumerate(curves.problem.kind_of):
        kind, axis = curves.problem.kinds[number], axes[parent[block]]
        box = boxes[block].tolist()
        placed.append(kind.centred(curves.pose[number, axis, box[3 - axis]], box))
    return placed
