"""The interface of a wafer kernel: its layouts, its memory, its cycles and its simulation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from flowrt.backends.wse.layout import Count, Grid, Layout
from flowrt.backends.wse.machine import Machine
from flowrt_kernels.dtypes import Array


class Kernel(ABC):
    """One piece of work at fixed sizes. Kernels are hashable, so equal layers are costed once.

    Every method but `run` must also accept a grid whose counts are arrays, one for each candidate.
    """

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def multiply_adds(self) -> int:
        return 0

    @abstractmethod
    def finest_grid(self) -> Grid:
        """The grid's dimensions, each with the most parts that it can be split into."""

    def allows(self, grid: Grid) -> Count:
        return True

    @abstractmethod
    def inputs(self, grid: Grid) -> list[Layout]: ...

    @abstractmethod
    def output(self, grid: Grid) -> Layout: ...

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        """What a core needs beside its tiles of the inputs and the output."""
        return 0

    @abstractmethod
    def cycles(self, grid: Grid, machine: Machine) -> Count:
        """For one sample, from the inputs' tiles being in place to the output's."""

    @abstractmethod
    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        """The output's tiles. Sums are kept in float32, and the caller rounds the result."""
