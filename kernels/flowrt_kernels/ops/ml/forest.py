"""A validated ensemble of decision trees, and its traversal in plain NumPy."""

from dataclasses import dataclass

import numpy as np

from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.locks import cached_property
from flowrt_kernels.ops.ml.branches import Branches
from flowrt_kernels.ops.ml.domain import as_matrix

# In the order in which TreeEnsemble numbers them.
AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}

# This many (row, tree) pairs are traversed at once, so that their arrays fit the L2 cache.
_WALKS = 2**14


@dataclass(frozen=True, eq=False)
class Votes:
    """Leaf n gives the weights from `starts[n]` up to `starts[n + 1]`, each to its target."""

    starts: Array
    targets: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Forest:
    roots: Array
    """For each tree a branch's number, or `~n` if it is only leaf n."""
    branches: Branches
    votes: Votes
    aggregate: str
    base: Array
    """For each target, what is added to the aggregate."""

    @cached_property
    def least_width(self) -> int:
        return int(self.branches.features.max(initial=-1)) + 1

    @property
    def divisor(self) -> int:
        return max(len(self.roots), 1) if self.aggregate == "AVERAGE" else 1

    def scores(self, x: Array) -> Array:
        """Votes are added tree by tree in the input's precision, so ties are reproducible."""
        x = as_matrix(x)
        require_width(self.least_width, x.shape[1])
        combine = AGGREGATES[self.aggregate]
        adding = combine is np.add
        totals = np.full((len(x), len(self.base)), 0 if adding else np.nan, x.dtype)
        step = max(1, _WALKS // max(len(self.roots), 1))
        for start in range(0, len(x), step):
            rows, votes = self._votes_of(self._leaves(x[start : start + step]))
            places = (start + rows) * len(self.base) + self.votes.targets[votes]
            combine.at(totals.reshape(-1), places, self.votes.weights[votes].astype(x.dtype))
        if not adding:
            totals[np.isnan(totals)] = 0
        result: Array = totals / self.divisor + self.base.astype(x.dtype)
        return result

    def _leaves(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree. All walks go down a level at a time."""
        branches, values = self.branches, x.ravel()
        ends = np.tile(self.roots, len(x))
        walks = np.flatnonzero(ends >= 0)
        nodes, row_starts = ends[walks], walks // max(len(self.roots), 1) * x.shape[1]
        while walks.size:
            value = values[row_starts + branches.features[nodes]]
            inside = (branches.lows[nodes] <= value) & (value <= branches.highs[nodes])
            ends[walks] = nodes = branches.children.take(2 * nodes + inside)
            going = np.flatnonzero(nodes >= 0)
            walks, nodes, row_starts = walks[going], nodes[going], row_starts[going]
        return ~ends.reshape(len(x), len(self.roots))

    def _votes_of(self, leaves: Array) -> tuple[Array, Array]:
        """The row and the number of each vote that these leaves cast."""
        starts = self.votes.starts[leaves]
        counts = self.votes.starts[leaves + 1] - starts
        rows = np.arange(len(leaves)).repeat(counts.sum(1))
        counts = counts.ravel()
        shifts = starts.ravel() - (counts.cumsum() - counts)
        return rows, np.arange(len(rows)) + shifts.repeat(counts)


def require_width(least_width: int, width: int) -> None:
    if width < least_width:
        raise ValueError(f"the trees read feature {least_width - 1}, but a row has only {width}")


def group_votes(leaves: Array, targets: Array, weights: Array, leaf_count: int) -> Votes:
    """`leaves` says which leaf casts each vote."""
    order = np.argsort(leaves, kind="stable")
    starts = leaves[order].searchsorted(np.arange(leaf_count + 1)).astype(INT64)
    return Votes(starts, targets[order], weights[order])
