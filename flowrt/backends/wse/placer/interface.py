"""The placer's inputs and results. They are independent of ONNX and of the contest's formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowrt.errors import InvalidArgument


class Shape(NamedTuple):
    """One way to run a block, which must fit the memory of a core.

    `takes` and `gives` are tags for the layouts of its input and its output. Each position at
    which a producer's `gives` differs from its consumer's `takes` counts as one mismatch.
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
    """The cost of a cycle of the slowest block, a unit of weighted wire, and a layout mismatch."""

    time: float = 1.0
    wire: float = 1.0
    adapter: float = 0.0


class PlacedBlock(NamedTuple):
    """The index of a block's shape, its lower left core, and its size as placed."""

    shape: int
    x: int
    y: int
    width: int
    height: int
    rotated: bool


@dataclass(frozen=True)
class Solution:
    """`wire_length` sums the weighted L1 distances between the centres of connected blocks."""

    placed: tuple[PlacedBlock, ...]
    cycles: float
    wire_length: float
    mismatches: int
    cost: float


class DoesNotFit(InvalidArgument):
    """`block` names a block that is too large on its own. It is None if only their sum is."""

    def __init__(self, message: str, block: str | None = None) -> None:
        super().__init__(message)
        self.block = block
