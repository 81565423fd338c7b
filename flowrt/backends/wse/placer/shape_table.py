"""A block's shapes as NumPy columns, since a block may have hundreds of thousands of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from flowrt.backends.wse.placer.interface import Shape

Integers = NDArray[np.int64]
Reals = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class ShapeTable(Sequence[Shape]):
    """`takes` and `gives` have a row for each shape."""

    width: Integers
    height: Integers
    cycles: Reals
    takes: Integers
    gives: Integers

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> ShapeTable:
        if isinstance(shapes, ShapeTable):
            return shapes
        width, height, cycles, takes, gives = zip(*shapes, strict=True)
        return cls(
            np.array(width, np.int64),
            np.array(height, np.int64),
            np.array(cycles, np.float64),
            np.array(takes, np.int64),
            np.array(gives, np.int64),
        )

    @property
    def tags(self) -> tuple[Integers, Integers]:
        return self.takes, self.gives

    def __len__(self) -> int:
        return len(self.cycles)

    @overload
    def __getitem__(self, index: int) -> Shape: ...
    @overload
    def __getitem__(self, index: slice) -> list[Shape]: ...
    def __getitem__(self, index: int | slice) -> Shape | list[Shape]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return Shape(
            int(self.width[index]),
            int(self.height[index]),
            float(self.cycles[index]),
            tuple(self.takes[index].tolist()),
            tuple(self.gives[index].tolist()),
        )
