"""The rules that every placement obeys: inside the fabric, no overlap, within core memory."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple


class Rectangle(NamedTuple):
    """`memory` is what its fullest core holds."""

    name: str
    x: int
    y: int
    width: int
    height: int
    memory: Fraction | float = 0

    def holds(self, x: int, y: int) -> bool:
        return self.x <= x < self.x + self.width and self.y <= y < self.y + self.height

    def distance_to(self, other: "Rectangle") -> Fraction:
        """From centre to centre, along the grid."""
        across = (2 * self.x + self.width) - (2 * other.x + other.width)
        up = (2 * self.y + self.height) - (2 * other.y + other.height)
        return Fraction(abs(across) + abs(up), 2)


def rectangle_faults(rectangles: Sequence[Rectangle], fabric: Rectangle) -> Iterator[str]:
    for name, x, y, width, height, memory in rectangles:
        if width < 1 or height < 1:
            yield f"{name} has no cores: it is {width}x{height}"
        elif not (fabric.holds(x, y) and fabric.holds(x + width - 1, y + height - 1)):
            yield (
                f"{name}, {width}x{height} at ({x}, {y}), leaves the "
                f"{fabric.width}x{fabric.height} fabric"
            )
        if not memory <= fabric.memory:
            yield (
                f"{name} needs {float(memory):,.1f} of memory on a core, "
                f"which has {float(fabric.memory):,.0f}"
            )
    yield from _overlaps(rectangles)


def _overlaps(rectangles: Sequence[Rectangle]) -> Iterator[str]:
    active: list[Rectangle] = []
    for new in sorted(rectangles, key=lambda rectangle: rectangle.x):
        active = [old for old in active if old.x + old.width > new.x]
        for old in active:
            y = max(old.y, new.y)
            if old.holds(new.x, y) and new.holds(new.x, y):
                yield f"{old.name} and {new.name} overlap at ({new.x}, {y})"
        active.append(new)
