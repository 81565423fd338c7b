"""Makes the placer shorten the sum of the blocks' cycles, where it would shorten the largest.

If a core had a price in cycles, each block would take the shape with the least sum of its cycles
and its cores' price. The lowest price at which all blocks fit shares the cores best. So the placer
is given a price in place of each shape's cycles: the lowest at which the shape is slow enough to be
considered, and it finds the lowest price that fits.
"""

import numpy as np

from flowrt.backends.wse.candidates import Candidates
from flowrt.backends.wse.placer import Shape

_PRICES = np.geomspace(1e-6, 1e12, 1000)
# Shapes this much slower than a block's best are allowed too, so that there is a choice to pack.
_SLACK = 1.03


def by_price(offered: Candidates, turns: int) -> list[Shape]:
    """The shapes of a block that runs `turns` times for each sample, with prices for cycles."""
    if not offered.shapes:
        return []
    cycles = np.array([shape.cycles for shape in offered.shapes])
    cores = offered.grids.width * offered.grids.height
    best = (turns * cycles + _PRICES[:, None] * cores).argmin(axis=1)
    steps = np.searchsorted(_SLACK * cycles[best], cycles).tolist()
    return [shape._replace(cycles=n) for shape, n in zip(offered.shapes, steps, strict=True)]
