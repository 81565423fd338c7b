"""The placer's entry points."""

import math
from collections.abc import Sequence

from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.interface import Block, DoesNotFit, Objective, Solution, Wire
from flowrt.backends.wse.placer.limits import Limits
from flowrt.backends.wse.placer.problem import MAX_BLOCKS, Problem
from flowrt.backends.wse.placer.rows import fitting_prefix, lay_out, packings
from flowrt.errors import InvalidArgument
from flowrt_kernels.interrupts import import_whole

_UNIT_WEIGHTS = Objective()


def place(
    blocks: Sequence[Block],
    wires: Sequence[Wire],
    width: int,
    height: int,
    objective: Objective = _UNIT_WEIGHTS,
    *,
    effort: float = 1.0,
) -> Solution:
    """Give each block a shape and a position, at the least cost that can be found.

    Blocks should come in the order in which data flows. `effort` scales a count of annealing
    moves, so the result does not depend on the machine's speed. At 0, blocks are packed in rows.
    """
    if not 0 <= effort < math.inf:
        raise InvalidArgument(f"effort must be a finite number that is not negative, got {effort}")
    problem = Problem.of(blocks, wires, width, height, objective)
    if not blocks:
        return problem.evaluate([])
    _require_each_to_fit(problem, blocks)
    limits = Limits(problem)
    best = _best_in_rows(problem, limits)
    if effort and len(blocks) > 1:
        import_whole("flowrt.backends.wse.placer.halving")
        from flowrt.backends.wse.placer.halving import successive_halving

        best = successive_halving(problem, limits, best, effort)
    if best is None:
        raise DoesNotFit(
            f"found no way to fit {len(blocks)} blocks on {width}x{height} cores at once: "
            f"their smallest shapes take {limits.least_area:,} of the {width * height:,} cores"
        )
    return best


def longest_prefix(blocks: Sequence[Block], width: int, height: int) -> int:
    """How many leading blocks `place` is sure to fit at once."""
    problem = Problem.of(blocks[:MAX_BLOCKS], [], width, height, _UNIT_WEIGHTS)
    return fitting_prefix(Curves.of(problem, math.inf))


def least_cycles(blocks: Sequence[Block], width: int, height: int) -> float | None:
    """The cycles of the slowest block when rows are packed for speed, or None if none fit."""
    problem = Problem.of(blocks, [], width, height, _UNIT_WEIGHTS)
    if not all(len(kind.cycles) for kind in problem.kinds):
        return None
    return Limits(problem).tightest_in_rows() if blocks else 0.0


def _best_in_rows(problem: Problem, limits: Limits) -> Solution | None:
    tightest = limits.tightest_in_rows()
    if tightest is None:
        return None
    best = None
    for limit in [tightest, *(limit for limit in limits.promising() if limit > tightest)]:
        if best and problem.objective.time * limit >= best.cost:
            break
        curves = Curves.of(problem, limit)
        for rows in packings(curves):
            if not rows.overflow:
                placement = problem.evaluate(lay_out(curves, rows))
                best = placement if best is None or placement.cost < best.cost else best
    return best


def _require_each_to_fit(problem: Problem, blocks: Sequence[Block]) -> None:
    for number, block in enumerate(blocks):
        if len(problem.kind(number).cycles):
            continue
        cause = "no split of it keeps within the fabric and the memory of a core"
        if len(block.shapes):
            least = min(block.shapes, key=lambda shape: shape.width * shape.height)
            cause = f"its smallest shape is {least.width}x{least.height}"
        width, height = problem.fabric
        message = f"{block.name!r} fits nowhere on {width}x{height} cores: {cause}"
        raise DoesNotFit(message, block.name)
