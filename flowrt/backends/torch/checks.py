"""Range checks that are read with the results, so that no step waits for the device.

On a GPU, an index that is out of range ends the whole CUDA context. So a step makes its indices
safe, and notes their extremes. The run fails when its results are first waited for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from flowrt.graph import Node
from flowrt.graph.evaluate import failure


class Check(NamedTuple):
    node: Node
    inputs: Sequence[str]
    """Its inputs' types and shapes, for the message."""
    low: int
    high: int
    error: Callable[[int], Exception]
    """The error for a number that is below `low` or above `high`."""


@dataclass(eq=False)
class PendingChecks:
    checks: Sequence[Check]
    extremes: Tensor
    """[check, 2]: the least and the greatest number that each has seen."""
    passed: bool = False

    def verify(self) -> None:
        """Waits for the device."""
        if self.passed or self.extremes.is_meta:
            return
        for check, found in zip(self.checks, self.extremes.tolist(), strict=True):
            for number in found:
                if not check.low <= number <= check.high:
                    raise failure(check.node, check.error(number), check.inputs)
        self.passed = True
