"""What the placer is asked, and what it answers. It knows no operators and no contest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowrt.errors import InvalidArgument


class Shape(NamedTuple):
    """One way to run a block, which must fit the memory of a core.

    `takes` and `gives` describe layouts. Each position at which a producer's `gives` differs from
    its consumer's `takes` is a mismatch.
    """

    width: int
    height: int
    cycles: float
    takes: tuple[int, ...] = ()
    gives: tuple[int, ...] = ()


class Block(NamedTuple):
    """Blocks that share one `shapes` object also share the work of preparing it."""

    name: str
    shapes: Sequence[Shape]
    rotatable: bool = True


class Wire(NamedTuple):
    """A connection between two blocks, given by their indices."""

    source: int
    target: int
    weight: float = 1.0


class Objective(NamedTuple):
    """The price of a cycle of the slowest block, of a unit of weighted wire, and of a mismatch."""

    time: float = 1.0
    wire: float = 1.0
    adapter: float = 0.0


class Spot(NamedTuple):
    """Where a block lies: the index of its shape, its lower left core, and its size as placed."""

    shape: int
    x: int
    y: int
    width: int
    height: int
    rotated: bool


@dataclass(frozen=True)
class Solution:
    """`wire_length` sums the weighted L1 distances between the centres of connected blocks."""

    spots: tuple[Spot, ...]
    cycles: float
    wire_length: float
    mismatches: int
    cost: float


class DoesNotFit(InvalidArgument):
    """`block` names one that fits nowhere even alone, or is None if there are just too many."""

    def __init__(self, message: str, block: str | None = None) -> None:
        super().__init__(message)
        self.block = block
