"""Slicing trees: floorplans in which each cut node puts two subtrees side by side along an axis.

Nodes are numbered blocks first, then cut nodes. The last is the fabric, whose one child is the
root. A tree fixes neither shapes nor positions: both follow from the shape curves.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrt.backends.wse.placer.rows import RowPacking
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import Int32s

Table = NDArray[np.int32]


class Tree(NamedTuple):
    """Compiled code's view of a table with a row for each field and a column for each node.

    A cut node's curve is double-buffered, and `slot` selects the current buffer. So restoring
    this table is enough to undo a move.
    """

    first: Int32s
    second: Int32s
    parent: Int32s
    axis: Int32s
    slot: Int32s


FIELDS = len(Tree._fields)


@inline
def view(table: Int32s, nodes: int) -> Tree:
    return Tree(table, table + nodes, table + 2 * nodes, table + 3 * nodes, table + 4 * nodes)


def tree_of(rows: RowPacking, shorten: bool) -> Table:
    """A row packing as a tree, balanced so that a move has few curves to recompute.

    With `shorten` the tree minimizes the rows' length, and otherwise their total depth. Rows that
    are too deep at every length need the second, or their overflow could not be measured.
    """
    blocks = rows.breaks[-1]
    table = np.zeros((FIELDS, 2 * blocks), np.int32)
    first, second, parent, axes, _ = table
    cuts = iter(range(blocks, 2 * blocks))

    def cut(left: int, right: int, axis: int) -> int:
        node = next(cuts)
        first[node], second[node], axes[node] = left, right, axis
        parent[[left, right]] = node
        return node

    def join(parts: list[int], axis: int) -> int:
        half = len(parts) // 2
        return cut(join(parts[:half], axis), join(parts[half:], axis), axis) if half else parts[0]

    root = join([join(list(row), rows.axis) for row in rows.serpentine()], 1 - rows.axis)
    cut(root, root, rows.axis if shorten else 1 - rows.axis)
    return table
