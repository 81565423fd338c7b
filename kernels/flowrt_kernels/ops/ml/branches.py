"""Convert every kind of decision-tree split to one test: is the feature inside an interval?

One loop with no special cases then handles six comparisons, set membership and both NaN rules.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array

# Numbered as in TreeEnsemble.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
_OPPOSITE = np.array([GT, GTE, LT, LEQ, NEQ, EQ])

MAX_DEPTH = 50_000
"""A tree's greatest depth, which bounds the time of a traversal."""


class Splits(NamedTuple):
    """The inner nodes as a model gives them. A child is a split's number, or `~n` for leaf n."""

    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    if_false: Array
    if_true: Array


@dataclass(frozen=True, eq=False)
class Branches:
    """A row goes to `children[n, 1]` if its feature is within the bounds, else `children[n, 0]`.

    A NaN feature is outside all bounds, and a NaN bound matches nothing. Branches form a DAG.
    """

    features: Array
    lows: Array
    highs: Array
    children: Array


def as_branches(splits: Splits, members: Array) -> Branches:
    """Branch n stands for split n, and more may follow. `members` has the sets, ended by NaN."""
    if (splits.features < 0).any():
        raise ValueError(f"feature ids must not be negative, got {splits.features.min()}")
    _require_no_cycle(np.stack((splits.if_false, splits.if_true), axis=1))
    features, modes, at, nan_is_true, if_false, if_true = _without_sets(splits, members)

    # The opposite comparison, with its children swapped, sends NaN the other way.
    turned = (modes == NEQ) | (nan_is_true & (modes < EQ) & ~np.isnan(at))
    modes, nan_is_true = np.where(turned, _OPPOSITE[modes], modes), nan_is_true ^ turned
    children = np.where(turned, (if_true, if_false), (if_false, if_true)).T
    above = np.where(at == np.inf, np.nan, np.nextafter(at, np.inf))
    below = np.where(at == -np.inf, np.nan, np.nextafter(at, -np.inf))
    endless = np.full_like(at, np.inf)
    lows = np.choose(modes, (-endless, -endless, at, above, at))
    highs = np.choose(modes, (at, below, endless, endless, at))

    # Where NaN must still count as inside, an extra branch first separates it from all numbers.
    guarded = np.flatnonzero(nan_is_true)
    order = np.concatenate((np.arange(len(modes)), guarded))
    branches = Branches(features[order], lows[order], highs[order], children[order])
    branches.lows[guarded], branches.highs[guarded] = -np.inf, np.inf
    branches.children[guarded, 0] = children[guarded, 1]
    branches.children[guarded, 1] = np.arange(len(modes), len(order))
    return branches


def _without_sets(splits: Splits, members: Array) -> Splits:
    """A test of membership becomes a binary search, which ends in a test of equality."""
    tests = np.flatnonzero(splits.modes == MEMBER)
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    if len(sets) - (not sets[-1].size) != len(tests):
        raise ValueError(
            f"membership_values must hold {len(tests)} sets, each ended by NaN, "
            f"got {len(sets) - (not sets[-1].size)}"
        )
    if not tests.size:
        return splits
    rows: list[tuple[float, ...]] = list(zip(*(column.tolist() for column in splits), strict=True))

    def search(test: tuple[float, ...], values: list[float]) -> tuple[float, ...]:
        feature, _, _, nan_is_true, if_false, if_true = test
        if len(values) < 2:
            return feature, EQ, values[0] if values else np.nan, nan_is_true, if_false, if_true
        half = len(values) // 2
        rows.extend((search(test, values[half:]), search(test, values[:half])))
        return feature, LT, values[half], False, len(rows) - 2, len(rows) - 1

    for number, values in zip(tests.tolist(), sets, strict=False):
        rows[number] = search(rows[number], sorted(set(values[~np.isnan(values)].tolist())))
    columns = zip(zip(*rows, strict=True), splits, strict=True)
    return Splits(*(np.array(column, old.dtype) for column, old in columns))


def _require_no_cycle(children: Array) -> None:
    """Kahn's algorithm: remove the splits without parents, level by level. A cycle remains."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    for _ in range(MAX_DEPTH):
        reached = children[level]
        reached = reached[reached >= 0]
        np.subtract.at(parents, reached, 1)
        level = np.sort(reached[parents[reached] == 0])
        level = level[np.diff(level, prepend=-1) > 0]
        if not level.size:
            break
    else:
        raise ValueError(f"a tree is deeper than the limit of {MAX_DEPTH} levels")
    if parents.any():
        raise ValueError("a tree has a cycle: one of its nodes is its own descendant")
