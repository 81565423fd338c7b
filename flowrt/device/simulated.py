"""What a simulated device adds to `Backend`: the modelled time and a picture of each program."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from flowrt.graph import Node


class Span(NamedTuple):
    """When a node has the first sample, in modelled seconds from its partition's start."""

    node: str
    kernel: str
    """The first node of those that share its cores."""
    epoch: int
    start: float
    duration: float


class Floorplan(Protocol):
    """How one partition lies on its device. All its times are modelled, not measured."""

    def summary(self) -> dict[str, Any]:
        """The figures, as plain data for JSON."""

    def lines(self) -> list[str]:
        """The main figures, as text."""

    def spans(self) -> list[Span]: ...

    def check(self) -> None:
        """Raise if the device could not hold it."""

    def svg(self, *, caption: bool = True) -> str:
        """The picture, under `lines` as a caption. The report embeds it, so escape all names."""

    def draw(self, path: str | os.PathLike[str]) -> None: ...


@runtime_checkable
class SimulatedBackend(Protocol):
    """A back end with this further method has its measured times labelled as simulation."""

    def floorplan(
        self, program: Any, sizes: Mapping[str, int], names: Mapping[Node, str], shared: bool
    ) -> Floorplan:
        """That of a program which `compile` returned, at these free sizes.

        `names` are the nodes' names in the plan. `shared` says that the plan has other simulated
        partitions, so this one cannot stay loaded.
        """
