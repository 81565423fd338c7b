"""Read the parallel lists in which models store trees, and refuse any that are malformed.

A forest that passes these checks can be traversed without bounds checks.
"""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import BOOL, INT64, Array
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.ml.branches import MEMBER, Splits, as_branches
from flowrt_kernels.ops.ml.domain import FLOAT64, sized
from flowrt_kernels.ops.ml.forest import AGGREGATES, Forest, group_votes

MAX_TARGETS = 2**24

_LEAF = -1
_COMPARISONS = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ"
_MODES = {f"BRANCH_{name}": mode for mode, name in enumerate(_COMPARISONS)} | {"LEAF": _LEAF}


def require_targets(count: int) -> int:
    if not 1 <= count <= MAX_TARGETS:
        raise ValueError(f"it must have from 1 to {MAX_TARGETS} targets, got {count}")
    return count


def reals(attributes: Mapping[str, Any], name: str) -> Array:
    """A list of floats, which may instead be given as a tensor of doubles."""
    tensor = attributes.get(f"{name}_as_tensor")
    if tensor is not None and attributes[name]:
        raise ValueError(f"it takes only one of {name} and {name}_as_tensor")
    return np.ravel(np.asarray(attributes[name] if tensor is None else tensor, FLOAT64))


def read_named_nodes(
    attributes: Mapping[str, Any], prefix: str, aggregate: str, base: Array
) -> Forest:
    """The older form, where a node is known by its tree's id and its own, and may be a leaf.

    The names of the lists of votes start with `prefix`.
    """
    require_choice("aggregate_function", aggregate, AGGREGATES)
    count = len(attributes["nodes_modes"])

    def column(name: str) -> Array:
        return sized(name, attributes[name], count, INT64)

    modes = _read_modes(attributes["nodes_modes"])
    inner, trees = modes != _LEAF, column("nodes_treeids")
    node_index = _NodeIndex(trees, column("nodes_nodeids"))
    numbers = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
    if_false, if_true = (
        node_index.find(name, trees[inner], column(name)[inner])
        for name in ("nodes_falsenodeids", "nodes_truenodeids")
    )
    splits = Splits(
        column("nodes_featureids")[inner],
        modes[inner],
        sized("nodes_values", reals(attributes, "nodes_values"), count, FLOAT64)[inner],
        _nan_is_true(attributes, count)[inner],
        numbers[if_false],
        numbers[if_true],
    )
    branches = as_branches(splits, np.empty(0))

    # A tree's root is the first of its nodes that is no child. Trees keep the model's order.
    is_child = np.zeros(count, BOOL)
    is_child[if_false] = is_child[if_true] = True
    tops = np.flatnonzero(~is_child)
    roots = np.sort(tops[np.unique(trees[tops], return_index=True)[1]])

    weights = reals(attributes, f"{prefix}_weights")
    vote_trees, vote_nodes, targets = (
        sized(f"{prefix}_{name}", attributes[f"{prefix}_{name}"], len(weights), INT64)
        for name in ("treeids", "nodeids", "ids")
    )
    _require_below(f"{prefix}_ids", targets, len(base))
    voters = numbers[node_index.find(f"{prefix}_nodeids", vote_trees, vote_nodes)]
    cast = voters < 0  # Some converters give votes to inner nodes, where they never count.
    votes = group_votes(~voters[cast], targets[cast], weights[cast], count - len(if_true))
    return Forest(numbers[roots], branches, votes, aggregate, base)


def read_indexed_nodes(attributes: Mapping[str, Any], aggregate: str) -> Forest:
    """TreeEnsemble's form, where splits and leaves are listed apart and known by position."""
    count, leaf_count = len(attributes["nodes_featureids"]), len(attributes["leaf_targetids"])

    def column(name: str) -> Array:
        return sized(name, attributes[name], count, INT64)

    def children(side: str) -> Array:
        name = f"nodes_{side}nodeids"
        ids, is_leaf = column(name), column(f"nodes_{side}leafs") != 0
        _require_below(name, ids[is_leaf], leaf_count)
        _require_below(name, ids[~is_leaf], count)
        return np.where(is_leaf, ~ids, ids)

    splits = Splits(
        column("nodes_featureids"),
        _require_below("nodes_modes", column("nodes_modes"), MEMBER + 1),
        sized("nodes_splits", attributes["nodes_splits"], count, FLOAT64),
        _nan_is_true(attributes, count),
        children("false"),
        children("true"),
    )
    members = attributes["membership_values"]
    branches = as_branches(splits, np.asarray(() if members is None else members, FLOAT64).ravel())
    base = np.zeros(require_targets(attributes["n_targets"]))
    votes = group_votes(
        np.arange(leaf_count),
        _require_below("leaf_targetids", np.array(attributes["leaf_targetids"], INT64), len(base)),
        sized("leaf_weights", attributes["leaf_weights"], leaf_count, FLOAT64),
        leaf_count,
    )
    roots = _require_below("tree_roots", np.array(attributes["tree_roots"], INT64), count)
    return Forest(roots, branches, votes, aggregate, base)


class _NodeIndex:
    """Finds a node's position in the lists from its tree's id and its own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._trees, self._ids = trees, ids
        self._known = np.sort(trees), np.sort(ids)
        keys = self._keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        repeated = self._order[1:][np.diff(self._sorted) == 0]
        if repeated.size:
            raise ValueError(f"tree {trees[repeated[0]]} has two nodes of id {ids[repeated[0]]}")

    def _keys(self, trees: Array, ids: Array) -> Array:
        """A key for each (tree, id) pair, made of ranks since the ids may be too large."""
        known_trees, known_ids = self._known
        keys: Array = known_trees.searchsorted(trees) * len(known_ids) + known_ids.searchsorted(ids)
        return keys

    def find(self, name: str, trees: Array, ids: Array) -> Array:
        absent = np.ones(len(ids), BOOL)
        found = self._sorted.searchsorted(self._keys(trees, ids))
        if self._order.size:
            found = self._order.take(found, mode="clip")
            absent = (self._trees[found] != trees) | (self._ids[found] != ids)
        if absent.any():
            raise ValueError(
                f"{name} names node {ids[absent][0]} of tree {trees[absent][0]}, "
                "which does not exist"
            )
        return found


def _read_modes(names: tuple[str, ...]) -> Array:
    modes = np.fromiter(map(_MODES.get, names, repeat(MEMBER)), INT64, len(names))
    for unknown in np.flatnonzero(modes == MEMBER)[:1]:
        require_choice("each of nodes_modes", names[unknown], _MODES)
    return modes


def _nan_is_true(attributes: Mapping[str, Any], count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return sized(name, attributes[name] or np.zeros(count), count, BOOL)


def _require_below(name: str, values: Array, limit: int) -> Array:
    outside = values[(values < 0) | (values >= limit)]
    if outside.size:
        raise ValueError(f"{name} must be at least 0 and below {limit}, got {outside[0]}")
    return values
