"""A checked problem in the form that every stage of the placer reads, and its exact cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse.placer.catalogue import Catalogue, Integers, Reals
from flowrt.backends.wse.placer.problem import Block, Objective, Solution, Spot, Wire
from flowrt.errors import InvalidArgument

X, Y = 0, 1
MAX_SIDE = 16_384
MAX_BLOCKS = 4_096


@dataclass(frozen=True, eq=False)
class Kind:
    """The poses that equal blocks can take on the fabric, fastest first.

    A pose is a shape, turned or not. `size` is indexed by axis, then by pose.
    """

    catalogue: Catalogue
    shape: Integers
    rotated: Integers
    size: Integers
    cycles: Reals

    @classmethod
    def of(cls, block: Block, width: int, height: int) -> Kind:
        catalogue = _checked_catalogue(block)
        turns = 2 if block.rotatable else 1
        shape = np.argsort(catalogue.cycles, kind="stable").repeat(turns)
        rotated = np.arange(len(shape)) % turns
        upright = np.stack([catalogue.width[shape], catalogue.height[shape]])
        size = np.where(rotated, upright[::-1], upright)
        fits = (size[X] <= width) & (size[Y] <= height)
        shape = shape[fits]
        return cls(catalogue, shape, rotated[fits], size[:, fits], catalogue.cycles[shape])

    def only(self, poses: np.ndarray) -> Kind:
        kept = self.shape[poses], self.rotated[poses], self.size[:, poses], self.cycles[poses]
        return Kind(self.catalogue, *kept)

    def count_within(self, limit: float) -> int:
        """How many poses take at most `limit` cycles."""
        return int(np.searchsorted(self.cycles, limit, side="right"))

    def spot_within(self, pose: int, box: Sequence[int]) -> Spot:
        """A pose in the middle of a box, which is an x, y, width and height."""
        width, height = self.size[:, pose].tolist()
        x, y = box[0] + (box[2] - width) // 2, box[1] + (box[3] - height) // 2
        return Spot(int(self.shape[pose]), x, y, width, height, bool(self.rotated[pose]))


@dataclass(frozen=True, eq=False)
class Task:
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
    ) -> Task:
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
        return int(max(table.shape[1] for kind in self.kinds for table in kind.catalogue.tags))

    def kind(self, block: int) -> Kind:
        return self.kinds[self.kind_of[block]]

    def appraise(self, spots: Sequence[Spot]) -> Solution:
        chosen = [(self.kind(block).catalogue, spot.shape) for block, spot in enumerate(spots)]
        cycles = float(max((shapes.cycles[shape] for shapes, shape in chosen), default=0))
        takes = [shapes.takes[shape].tolist() for shapes, shape in chosen]
        gives = [shapes.gives[shape].tolist() for shapes, shape in chosen]
        length = math.fsum(
            wire.weight * _distance(spots[wire.source], spots[wire.target]) for wire in self.wires
        )
        mismatches = sum(
            given != taken
            for wire in self.wires
            for given, taken in zip(gives[wire.source], takes[wire.target], strict=False)
        )
        price = self.objective
        cost = price.time * cycles + price.wire * length + price.adapter * mismatches
        return Solution(tuple(spots), cycles, length, mismatches, cost)


def _distance(a: Spot, b: Spot) -> float:
    across = a.x - b.x + (a.width - b.width) / 2
    up = a.y - b.y + (a.height - b.height) / 2
    return abs(across) + abs(up)


def _checked_catalogue(block: Block) -> Catalogue:
    if not len(block.shapes):
        nothing = np.zeros(0, np.int64)
        return Catalogue(nothing, nothing, np.zeros(0), nothing[:, None], nothing[:, None])
    catalogue = Catalogue.of(block.shapes)
    sound = (catalogue.width > 0) & (catalogue.height > 0)
    sound &= np.isfinite(catalogue.cycles) & (catalogue.cycles >= 0)
    if not sound.all():
        raise InvalidArgument(
            f"block {block.name!r}: a shape needs positive sides and a finite count of cycles, "
            f"got {catalogue[int(sound.argmin())]}"
        )
    return catalogue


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
