"""A wafer working in one number format: what its basic steps cost, and how it rounds."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from flowrt.backends.wse.layout import Count, Grid, ceil_div
from flowrt.backends.wse.profile import Profile
from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType

DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}
WAVELET_BYTES = 4
"""A link carries one wavelet a cycle. Sums, and values to or from the host, take one each."""


@dataclass(frozen=True)
class Machine:
    profile: Profile
    dtype: DType = FLOAT32

    @property
    def narrow(self) -> bool:
        return self.dtype.itemsize < WAVELET_BYTES

    def round(self, x: Array) -> Array:
        """The values as a core stores them, held in float32."""
        return x.astype(self.dtype, copy=False).astype(FLOAT32, copy=False)

    def round_weight(self, x: Array) -> Array:
        """Finite weights saturate: a mask's -3.4e38 would become -inf, and 0 times it NaN."""
        x = x.astype(FLOAT32, copy=False)
        if not self.narrow:
            return x
        largest = float(ml_dtypes.finfo(self.dtype).max)
        return self.round(np.where(np.isinf(x), x, x.clip(-largest, largest)))

    def wavelets(self, cells: Count) -> Count:
        return ceil_div(cells * self.dtype.itemsize, WAVELET_BYTES)

    @property
    def multiply_add_cycles(self) -> float:
        profile = self.profile
        return profile.multiply_add_cycles_16 if self.narrow else profile.multiply_add_cycles_32

    @property
    def multiply_adds_per_second(self) -> float:
        """With every core in one endless vector instruction."""
        return self.profile.cores * self.profile.clock_hz / self.multiply_add_cycles

    def product(self, rows: Count, depth: Count, columns: Count) -> Count:
        """A matrix product on one core, as vector multiply-adds along the result's longer side."""
        vectors, length = depth * np.minimum(rows, columns), np.maximum(rows, columns)
        return vectors * (self.profile.vector_setup_cycles + length * self.multiply_add_cycles)

    def sweep(self, cells: Count, vectors: Count = 1) -> Count:
        """One cheap operation, such as an add, on each cell."""
        profile = self.profile
        each = profile.element_cycles_16 if self.narrow else profile.element_cycles_32
        return cells * each + vectors * profile.vector_setup_cycles

    def function(self, cells: Count) -> Count:
        """A function such as exp on each cell."""
        return cells * self.profile.function_cycles + self.profile.vector_setup_cycles

    def broadcast(self, wavelets: Count, grid: Grid, dim: str) -> Count:
        """One core sends to all along `dim`. Flows that share a link take turns."""
        latency = (grid[dim] - 1) * self.profile.hop_cycles
        return (grid[dim] > 1) * ((wavelets + latency) * grid.spacing(dim) + self._relay)

    def reduce(self, wavelets: Count, grid: Grid, dim: str) -> Count:
        """A chain along `dim`, as in Luczynski et al., 'Near-Optimal Wafer-Scale Reduce'."""
        spacing = grid.spacing(dim)
        depth = (grid[dim] - 1) * (spacing * self.profile.hop_cycles + self._relay)
        return (grid[dim] > 1) * (wavelets * spacing + depth + self.profile.step_cycles)

    def all_reduce(self, wavelets: Count, grid: Grid, dim: str) -> Count:
        return self.reduce(wavelets, grid, dim) + self.broadcast(wavelets, grid, dim)

    def relayout(self, wavelets: Count, grid: Grid) -> Count:
        """An all-to-all in a rectangle: a quarter of the data crosses its bisection each way."""
        crossing = wavelets / (4 * np.minimum(grid.width, grid.height))
        latency = (grid.width + grid.height - 2) * self.profile.hop_cycles
        return (grid.width * grid.height > 1) * (crossing + latency)

    @property
    def _relay(self) -> float:
        """A wavelet goes from the router to the core, through one operation, and back."""
        return 2 * self.profile.ramp_cycles + 1
