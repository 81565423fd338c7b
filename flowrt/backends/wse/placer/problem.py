"""The validated problem that every stage of the placer reads, and its exact cost function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse.placer.interface import Block, Objective, PlacedBlock, Solution, Wire
from flowrt.backends.wse.placer.shape_table import Integers, Reals, ShapeTable
from flowrt.errors import InvalidArgument

X, Y = 0, 1
MAX_SIDE = 16_384
MAX_BLOCKS = 4_096


@dataclass(frozen=True, eq=False)
class Kind:
    """What blocks with the same shapes share: the poses that fit the fabric, fastest first.

    A pose is a shape with an orientation. `size` is indexed by axis, then by pose.
    """

    shapes: ShapeTable
    shape: Integers
    rotated: Integers
    size: Integers
    cycles: Reals

    @classmethod
    def of(cls, block: Block, width: int, height: int) -> Kind:
        table = _checked_table(block)
        turns = 2 if block.rotatable else 1
        shape = np.argsort(table.cycles, kind="stable").repeat(turns)
        rotated = np.arange(len(shape)) % turns
        upright = np.stack([table.width[shape], table.height[shape]])
        size = np.where(rotated, upright[::-1], upright)
        fits = (size[X] <= width) & (size[Y] <= height)
        shape = shape[fits]
        return cls(table, shape, rotated[fits], size[:, fits], table.cycles[shape])

    def only(self, poses: np.ndarray) -> Kind:
        kept = self.shape[poses], self.rotated[poses], self.size[:, poses], self.cycles[poses]
        return Kind(self.shapes, *kept)

    def count_within(self, limit: float) -> int:
        """How many poses take at most `limit` cycles."""
        return int(np.searchsorted(self.cycles, limit, side="right"))

    def centred(self, pose: int, box: Sequence[int]) -> PlacedBlock:
        """Centre a pose in a box, given as x, y, width and height."""
        width, height = self.size[:, pose].tolist()
        x, y = box[0] + (box[2] - width) // 2, box[1] + (box[3] - height) // 2
        return PlacedBlock(int(self.shape[pose]), x, y, width, height, bool(self.rotated[pose]))


@dataclass(frozen=True, eq=False)
class Problem:
    kinds: tuple[Kind, ...]
    kind_of: tuple[int, ...]
    wires: tuple[Wire, ...]
    fabric: tuple[int, int]
    objective: Objective

    @classmethod
    def of(
        cls,
        blocks: Sequence[Block],
        wires: Sequence[Wire],
        width: int,
        height: int,
        objective: Objective,
    ) -> Problem:
        _check(len(blocks), wires, width, height, objective)
        keys = [(id(block.shapes), block.rotatable) for block in blocks]
        examples = dict(zip(keys, blocks, strict=True))
        numbers = {key: number for number, key in enumerate(examples)}
        kinds = tuple(Kind.of(block, width, height) for block in examples.values())
        kind_of = tuple(numbers[key] for key in keys)
        between = tuple(wire for wire in wires if wire.source != wire.target)
        return cls(kinds, kind_of, between, (width, height), objective)

    def __len__(self) -> int:
        return len(self.kind_of)

    @property
    def tag_count(self) -> int:
        return int(max(table.shape[1] for kind in self.kinds for table in kind.shapes.tags))

    def kind(self, block: int) -> Kind:
        return self.kinds[self.kind_of[block]]

    def evaluate(self, placed: Sequence[PlacedBlock]) -> Solution:
        chosen = [(self.kind(block).shapes, where.shape) for block, where in enumerate(placed)]
        cycles = float(max((shapes.cycles[shape] for shapes, shape in chosen), default=0))
        takes = [shapes.takes[shape].tolist() for shapes, shape in chosen]
        gives = [shapes.gives[shape].tolist() for shapes, shape in chosen]
        length = math.fsum(
            wire.weight * _distance(placed[wire.source], placed[wire.target]) for wire in self.wires
        )
        mismatches = sum(
            given != taken
            for wire in self.wires
            for given, taken in zip(gives[wire.source], takes[wire.target], strict=False)
        )
        price = self.objective
        cost = price.time * cycles + price.wire * length + price.adapter * mismatches
        return Solution(tuple(placed), cycles, length, mismatches, cost)


def _distance(a: PlacedBlock, b: PlacedBlock) -> float:
    across = a.x - b.x + (a.width - b.width) / 2
    up = a.y - b.y + (a.height - b.height) / 2
    return abs(across) + abs(up)


def _checked_table(block: Block) -> ShapeTable:
    if not len(block.shapes):
        nothing = np.zeros(0, np.int64)
        return ShapeTable(nothing, nothing, np.zeros(0), nothing[:, None], nothing[:, None])
    table = ShapeTable.of(block.shapes)
    valid = (table.width > 0) & (table.height > 0)
    valid &= np.isfinite(table.cycles) & (table.cycles >= 0)
    if not valid.all():
        raise InvalidArgument(
            f"block {block.name!r}: a shape needs positive sides and a finite count of cycles, "
            f"got {table[int(valid.argmin())]}"
        )
    return table


def _check(count: int, wires: Sequence[Wire], width: int, height: int, price: Objective) -> None:
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise InvalidArgument(f"a fabric's sides must be 1 to {MAX_SIDE}, got {width}x{height}")
    if count > MAX_BLOCKS:
        raise InvalidArgument(f"the placer takes at most {MAX_BLOCKS} blocks at once, got {count}")
    for wire in wires:
        if not (0 <= wire.source < count and 0 <= wire.target < count):
            raise InvalidArgument(f"{wire} must join two of the {count} blocks")
        if not 0 <= wire.weight < math.inf:
            raise InvalidArgument(f"{wire} needs a finite weight that is not negative")
    if not all(0 <= weight < math.inf for weight in price):
        raise InvalidArgument(f"{price} needs finite weights that are not negative")
