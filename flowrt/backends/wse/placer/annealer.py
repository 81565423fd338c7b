"""Prepares the tables that compiled annealing reads, and turns its result into a placement."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.placer import annealing
from flowrt.backends.wse.placer.catalogue import Integers
from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.problem import Solution, Spot
from flowrt.backends.wse.placer.sizing import Problem
from flowrt.backends.wse.placer.tree import Table
from flowrt_kernels.dtypes import Array

# Whole numbers make every machine take the same decisions. This is the worst wiring's cost.
_FULL_SCALE = 2.0**40
_QUANTILES = (np.arange(annealing.SAMPLES) + 0.5) / annealing.SAMPLES
_EXPONENTIAL = np.rint(-1024 * np.log(_QUANTILES))
# While overflow is cheap, a tree can keep its short wires as it looks for room.
_PRICE_RAMP = np.geomspace(0.15, 3, annealing.STAGES)


class Draft(NamedTuple):
    """A tree under some curves. Its placement is legal only if `overflow` is 0.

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


def anneal(curves: Curves, start: Table, schedule: Schedule) -> Draft | None:
    """The best tree found, or None if `start` overflows the fabric by more than curves can say."""
    task, tree = curves.task, start.copy()
    scale = _FULL_SCALE / _worst_wiring(curves)
    fields = _problem(curves, scale)
    record = np.array([_word(fields[name]) for name in Problem._fields], np.uint64)
    work, plan = np.empty((2, *tree.shape), np.int32), _plan(schedule, scale)
    seed, moves = np.array([schedule.seed + 1], np.int64), -(-schedule.moves // annealing.STAGES)
    arrays: list[Array] = [record, tree, work, plan, seed]
    overflow = annealing.anneal.call(*map(_word, arrays), moves)
    if overflow < 0:
        return None
    boxes = np.hstack([fields["corners"], fields["sizes"]])[: len(task)]
    return Draft(curves, tree, overflow, task.appraise(_spots(curves, tree, boxes)), boxes)


def _plan(schedule: Schedule, scale: float) -> Integers:
    temperatures = np.geomspace(schedule.hot, schedule.cold, annealing.STAGES)
    scaled = scale * np.concatenate([temperatures, schedule.overflow_price * _PRICE_RAMP])
    return np.concatenate([scaled.clip(1, _FULL_SCALE), _EXPONENTIAL]).astype(np.int64)


def _word(value: np.ndarray | int) -> int:
    return value.ctypes.data if isinstance(value, np.ndarray) else value


def _worst_wiring(curves: Curves) -> float:
    task = curves.task
    length = sum(task.fabric) * sum(wire.weight for wire in task.wires)
    return task.objective.wire * length + task.objective.adapter * len(task.wires) or 1.0


def _problem(curves: Curves, scale: float) -> dict[str, np.ndarray | int]:
    task, nodes = curves.task, 2 * len(curves.task)
    weights = np.array([wire.weight for wire in task.wires])
    return {
        "blocks": len(task),
        "top": nodes - 1,
        "points": curves.points,
        "wires": len(task.wires),
        "tag_count": curves.tags.shape[-1],
        "adapter_price": round(scale * task.objective.adapter) if task.wires else 0,
        "fabric": np.array(task.fabric, np.int64),
        "kind_of": np.array(task.kind_of, np.int64),
        "ends": np.array([(wire.source, wire.target) for wire in task.wires], np.int64),
        # For half a core of length, since a centre may lie between two cores.
        "prices": np.rint(weights * task.objective.wire * scale / 2).astype(np.int64),
        "extents": curves.extent,
        "tags": curves.tags,
        "curves": np.empty((len(task), 2, curves.points), np.int16),
        "queue": np.empty(nodes, np.int64),
        "stale": np.zeros(nodes, np.int64),
        "corners": np.empty((nodes, 2), np.int64),
        "sizes": np.empty((nodes, 2), np.int64),
    }


def _spots(curves: Curves, tree: Table, boxes: Integers) -> list[Spot]:
    _, _, parent, axes, _ = tree
    spots = []
    for block, number in enumerate(curves.task.kind_of):
        kind, axis = curves.task.kinds[number], axes[parent[block]]
        box = boxes[block].tolist()
        spots.append(kind.spot_within(curves.pose[number, axis, box[3 - axis]], box))
    return spots
