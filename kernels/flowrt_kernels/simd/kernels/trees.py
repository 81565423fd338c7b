"""Sums the votes of decision trees, several walks at a time and with no branch on the data.

A walk is a chain of dependent loads, and which way it turns cannot be predicted. So each step
picks its child by index, and several walks advance together to hide each other's latency: rows
down one tree or, where there are too few, one row down several trees. A leaf is its own child,
so walks that end early simply stay put.

Features are first turned into integer keys of the same order. One subtraction and one unsigned
comparison then test an interval, for floats and doubles alike.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64, Array
from flowrt_kernels.ops.ml.domain import matrix_shape
from flowrt_kernels.ops.ml.forest import Forest, require_width
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import Doubles, Floats, Int32s, Ints, stack
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# As many walks as fit in registers. Their keys for one feature fill a cache line.
_WALKS = 8
_WALK_VECTORS = 4  # Room for them at the narrowest vector width.

# A job takes its rows down one tree after another. Their keys and sums share the second-level
# cache with that tree, and enough jobs remain for the threads to end together.
_JOB_BYTES = 128 * 1024
_MOST_JOB_ROWS = 512
_LEAST_JOBS = 16
_WORK_PER_WALK = 32

# A node is half a cache line, and is known by its offset in words. Leaves have negative offsets.
_NODE_WORDS = 4
# A branch's first two words, and a leaf's first.
_LOW, _SPAN, _WEIGHT = 0, 1, 0
# Half words. A leaf holds its first vote itself, and where the rest are.
_MORE_START, _MORE_END, _KEY, _CHILDREN, _TARGET = 2, 3, 4, 5, 7

_MAGNITUDE = 2**63 - 1


class PackedForest(NamedTuple):
    nodes: Array
    origin: int
    """The word of `nodes` that offsets count from."""
    roots: Array
    """Padded to whole groups of walks with a leaf that casts no vote."""
    features: Array
    """The features that some branch reads."""
    targets: Array
    weights: Array
    base: Array
    trees: int
    divisor: int


def pack(forest: Forest, dtype: np.dtype[np.floating]) -> PackedForest:
    """Lay out a forest that sums or averages, for inputs of `dtype`."""
    branches, votes = forest.branches, forest.votes
    weights, base = (v.astype(dtype).astype(np.float64) for v in (votes.weights, forest.base))
    starts = np.append(votes.starts, votes.starts[-1])
    leaf_count = len(starts) - 1
    nodes = memory.aligned((leaf_count + len(branches.features)) * _NODE_WORDS, INT64)
    table = nodes.reshape(-1, _NODE_WORDS)
    table[:] = 0

    inner = table[leaf_count:]
    features, columns = np.unique(branches.features, return_inverse=True)
    inner[:, _LOW] = _keys(branches.lows)
    spans = _keys(branches.highs) - inner[:, _LOW] + 1  # It may wrap, and is read as unsigned.
    inner[:, _SPAN] = np.where(branches.lows <= branches.highs, spans, 0)
    inner.view(np.int32)[:, _KEY] = columns * _WALKS
    inner.view(np.int32)[:, _CHILDREN : _CHILDREN + 2] = branches.children * _NODE_WORDS

    words, halves = (table[:leaf_count].view(kind)[::-1] for kind in (np.float64, np.int32))
    voting = np.diff(starts) > 0
    words[voting, _WEIGHT] = weights[starts[:-1][voting]]
    halves[voting, _TARGET] = votes.targets[starts[:-1][voting]]
    halves[:, _MORE_START], halves[:, _MORE_END] = starts[:-1] + 1, starts[1:]
    halves[:, _CHILDREN : _CHILDREN + 2] = ~np.arange(leaf_count)[:, None] * _NODE_WORDS

    trees = len(forest.roots)
    roots = np.append(forest.roots, np.full(-trees % _WALKS, -leaf_count)) * _NODE_WORDS
    origin = leaf_count * _NODE_WORDS
    return PackedForest(
        nodes, origin, roots, features, votes.targets, weights, base, trees, forest.divisor
    )


def forest_scores(tape: Tape, x: View, forest: PackedForest) -> View:
    """The same bits as `Forest.scores`. `x` is float32 or float64, with any strides."""
    rows, width = matrix_shape(x.shape)
    features, targets = len(forest.features), len(forest.base)
    require_width(int(forest.features[-1]) + 1 if features else 0, width)
    result = tape.empty((rows, targets), x.dtype)
    fitting = _JOB_BYTES // (8 * (features + targets))
    job_rows = memory.round_up(max(1, min(fitting, _MOST_JOB_ROWS, rows // _LEAST_JOBS)), _WALKS)
    nodes = tape.constant(forest.nodes).slice(0, forest.origin - _NODE_WORDS, None)
    lists = forest.roots, forest.features, forest.targets, forest.weights, forest.base
    tape.call(
        _score_floats if x.dtype == FLOAT32 else _score_doubles,
        -(-rows // job_rows),
        (x, result),
        (rows, job_rows, x.strides[0], x.strides[-1]),
        (nodes, *map(tape.constant, lists), forest.trees, features, targets, forest.divisor),
        tape.scratch(2 * job_rows * max(features, 1)),
        work=rows * (forest.trees * _WORK_PER_WALK + features + targets),
    )
    return result


def _keys(values: Array) -> Array:
    """Integers in the order of these doubles. The zeros are one, and NaN is beyond infinity."""
    bits: Array = (values + 0.0).view(INT64)
    return np.asarray(bits ^ (bits >> 63 & _MAGNITUDE))


class _Rows(NamedTuple):
    total: int
    per_job: int
    stride: int
    feature_stride: int


class _Trees(NamedTuple):
    first_leaf: Ints
    roots: Ints
    features: Ints
    targets: Ints
    weights: Doubles
    base: Doubles
    tree_count: int
    feature_count: int
    target_count: int
    divisor: int


@kernel
def _score_floats(
    lo: int, hi: int, thread: int, x: Floats, y: Floats, rows: _Rows, trees: _Trees, room: Scratch
) -> None:
    _score(lo, hi, x, y, rows, trees, Ints(thread_scratch(room, thread)))


@kernel
def _score_doubles(
    lo: int, hi: int, thread: int, x: Doubles, y: Doubles, rows: _Rows, trees: _Trees, room: Scratch
) -> None:
    _score(lo, hi, x, y, rows, trees, Ints(thread_scratch(room, thread)))


@inline
def _score(
    lo: int,
    hi: int,
    x: Floats | Doubles,
    y: Floats | Doubles,
    rows: _Rows,
    trees: _Trees,
    keys: Ints,
) -> None:
    width = trees.target_count
    for job in range(lo, hi):
        first = job * rows.per_job
        count, sums = min(rows.per_job, rows.total - first), y + first * width
        grouped = count - count % _WALKS
        for row in range(count):
            features = x + (first + row) * rows.stride
            _write_keys(features, rows.feature_stride, trees, _row_keys(keys, row, trees))
        for place in range(count * width):
            sums[place] = 0
        for tree in range(trees.tree_count if grouped else 0):
            for row in range(0, grouped, _WALKS):
                group = keys + row * trees.feature_count
                _walk(trees, trees.roots + tree, 0, group, 1, sums + row * width, width)
        for row in range(grouped, count):
            for tree in range(0, trees.tree_count, _WALKS):
                alone = _row_keys(keys, row, trees)
                _walk(trees, trees.roots + tree, 1, alone, 0, sums + row * width, 0)
        for row in range(count):
            for target in range(width):
                sums[row * width + target] /= trees.divisor
                sums[row * width + target] += trees.base[target]


@inline
def _row_keys(keys: Ints, row: int, trees: _Trees) -> Ints:
    """Keys lie as [group of rows, feature, row of the group]."""
    return keys + (row - row % _WALKS) * trees.feature_count + row % _WALKS


@inline
def _write_keys(features: Floats | Doubles, stride: int, trees: _Trees, keys: Ints) -> None:
    for column in range(trees.feature_count):
        key = keys + column * _WALKS
        Doubles(key)[0] = features[trees.features[column] * stride] + 0.0
        key[0] ^= key[0] >> 63 & _MAGNITUDE


@inline
def _walk(
    trees: _Trees,
    roots: Ints,
    root_step: int,
    keys: Ints,
    key_step: int,
    sums: Floats | Doubles,
    sum_step: int,
) -> None:
    """Take `_WALKS` walks to their leaves, and add the votes. A step leads to the next walk."""
    nodes, at = trees.first_leaf + _NODE_WORDS, Ints(stack(_WALK_VECTORS))
    for walk in range(_WALKS):
        at[walk] = roots[walk * root_step]
    all_ended = 0
    while all_ended >= 0:
        all_ended = -1
        for walk in range(_WALKS):
            node = nodes + at[walk]
            key = keys[Int32s(node)[_KEY] + walk * key_step]
            inside = np.uint64(key) - np.uint64(node[_LOW]) < np.uint64(node[_SPAN])
            at[walk] = Int32s(node)[_CHILDREN + int(inside)]
            all_ended &= at[walk]
    for walk in range(_WALKS):
        leaf, totals = Int32s(nodes + at[walk]), sums + walk * sum_step
        totals[leaf[_TARGET]] += Doubles(leaf)[_WEIGHT]
        for vote in range(leaf[_MORE_START], leaf[_MORE_END]):
            totals[trees.targets[vote]] += trees.weights[vote]
