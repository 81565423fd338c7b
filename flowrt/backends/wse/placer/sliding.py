"""Slides placed blocks to where their wires are shortest, one axis at a time."""

from typing import Any

import numpy as np
from scipy import optimize, sparse

from flowrt.backends.wse.placer.catalogue import Integers
from flowrt.backends.wse.placer.problem import Solution
from flowrt.backends.wse.placer.task import Task, X, Y

_SWEEPS = 4


def slide(task: Task, placement: Solution) -> Solution:
    if not placement.wire_length:
        return placement
    corners = np.array([(spot.x, spot.y) for spot in placement.spots]).T
    sizes = np.array([(spot.width, spot.height) for spot in placement.spots]).T
    for _ in range(_SWEEPS):
        for axis in (X, Y):
            corners[axis] = _best_positions(task, corners, sizes, axis)
        places = zip(placement.spots, corners.T.tolist(), strict=True)
        moved = task.appraise([spot._replace(x=x, y=y) for spot, (x, y) in places])
        if moved.cost >= placement.cost:
            break
        placement = moved
    return placement


def _best_positions(task: Task, corners: Integers, sizes: Integers, axis: int) -> Integers:
    """A linear program in the blocks' positions and the wires' lengths along `axis`."""
    size, room = sizes[axis], task.fabric[axis] - sizes[axis]
    behind, ahead = _facing_pairs(task, corners, sizes, axis)
    sources, targets, weights = map(np.array, zip(*task.wires, strict=True))
    blocks, lengths = sparse.eye_array(len(task), format="csr"), sparse.eye_array(len(weights))
    span, offset = blocks[sources] - blocks[targets], (size[sources] - size[targets]) / 2
    rows: Any = [[span, -lengths], [-span, -lengths], [blocks[behind] - blocks[ahead], None]]
    constraints: Any = sparse.block_array(rows)
    solution = optimize.linprog(
        np.concatenate([np.zeros(len(task)), weights / weights.max()]),
        constraints,
        np.concatenate([-offset, offset, -size[behind]]),
        bounds=[(0, most) for most in room.tolist()] + [(0, None)] * len(weights),
        method="highs-ds",
    )
    if solution.x is None:
        return np.asarray(corners[axis])
    # A vertex lies on halves, and rounding all of them down keeps blocks apart.
    return np.asarray(np.rint(2 * solution.x[: len(task)]).astype(np.int64) // 2)


def _facing_pairs(task: Task, corners: Integers, sizes: Integers, axis: int) -> Integers:
    """The pairs of blocks that would collide first if they slid along `axis`."""
    pairs = []
    nearest = np.full(task.fabric[1 - axis], -1)
    for block in np.argsort(corners[axis], kind="stable").tolist():
        start = corners[1 - axis, block]
        shadow = nearest[start : start + sizes[1 - axis, block]]
        pairs += [(behind, block) for behind in np.unique(shadow[shadow >= 0])]
        shadow[:] = block
    return np.array(pairs, np.int64).reshape(-1, 2).T
