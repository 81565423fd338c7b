"""Slides placed blocks to where their wires are shortest, one axis at a time."""

from typing import Any

import numpy as np
from scipy import optimize, sparse

from flowrt.backends.wse.placer.interface import Solution
from flowrt.backends.wse.placer.problem import Problem, X, Y
from flowrt.backends.wse.placer.shape_table import Integers

_SWEEPS = 4


def slide(problem: Problem, placement: Solution) -> Solution:
    if not placement.wire_length:
        return placement
    corners = np.array([(where.x, where.y) for where in placement.placed]).T
    sizes = np.array([(where.width, where.height) for where in placement.placed]).T
    for _ in range(_SWEEPS):
        for axis in (X, Y):
            corners[axis] = _best_positions(problem, corners, sizes, axis)
        places = zip(placement.placed, corners.T.tolist(), strict=True)
        moved = problem.evaluate([where._replace(x=x, y=y) for where, (x, y) in places])
        if moved.cost >= placement.cost:
            break
        placement = moved
    return placement


def _best_positions(problem: Problem, corners: Integers, sizes: Integers, axis: int) -> Integers:
    """A linear program in the blocks' positions and the wires' lengths along `axis`."""
    size, room = sizes[axis], problem.fabric[axis] - sizes[axis]
    behind, ahead = _facing_pairs(problem, corners, sizes, axis)
    sources, targets, weights = map(np.array, zip(*problem.wires, strict=True))
    blocks, lengths = sparse.eye_array(len(problem), format="csr"), sparse.eye_array(len(weights))
    span, offset = blocks[sources] - blocks[targets], (size[sources] - size[targets]) / 2
    rows: Any = [[span, -lengths], [-span, -lengths], [blocks[behind] - blocks[ahead], None]]
    constraints: Any = sparse.block_array(rows)
    solution = optimize.linprog(
        np.concatenate([np.zeros(len(problem)), weights / weights.max()]),
        constraints,
        np.concatenate([-offset, offset, -size[behind]]),
        bounds=[(0, most) for most in room.tolist()] + [(0, None)] * len(weights),
        method="highs-ds",
    )
    if solution.x is None:
        return np.asarray(corners[axis])
    # The optimum is half-integral. Rounding every position down creates no overlap.
    return np.asarray(np.rint(2 * solution.x[: len(problem)]).astype(np.int64) // 2)


def _facing_pairs(problem: Problem, corners: Integers, sizes: Integers, axis: int) -> Integers:
    """The pairs of blocks that would collide first if they slid along `axis`."""
    pairs = []
    nearest = np.full(problem.fabric[1 - axis], -1)
    for block in np.argsort(corners[axis], kind="stable").tolist():
        start = corners[1 - axis, block]
        shadow = nearest[start : start + sizes[1 - axis, block]]
        pairs += [(behind, block) for behind in np.unique(shadow[shadow >= 0])]
        shadow[:] = block
    return np.array(pairs, np.int64).reshape(-1, 2).T
