"""Slicing trees: floorplans in which each joint lays two parts side by side along an axis.

Blocks are the first nodes, joints follow, and the last node is the fabric, whose one child is the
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

    A joint has two places for its curve, and `slot` picks one. So restoring the table is all that
    undoing a move takes.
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
    """A balanced tree, so that a move has few curves to renew.

    It makes the rows as short as it can, or else as shallow. Only depth can measure the overflow
    of rows that are too deep at any length.
    """
    blocks = rows.cuts[-1]
    table = np.zeros((FIELDS, 2 * blocks), np.int32)
    first, second, parent, axes, _ = table
    joints = iter(range(blocks, 2 * blocks))

    def joint(left: int, right: int, axis: int) -> int:
        node = next(joints)
        first[node], second[node], axes[node] = left, right, axis
        parent[[left, right]] = node
        return node

    def join(parts: list[int], axis: int) -> int:
        half = len(parts) // 2
        return joint(join(parts[:half], axis), join(parts[half:], axis), axis) if half else parts[0]

    root = join([join(list(row), rows.axis) for row in rows.winding()], 1 - rows.axis)
    joint(root, root, rows.axis if shorten else 1 - rows.axis)
    return table
