"""Rules that several operations share. Sizes that vary are checked when the graph runs."""

from collections.abc import Sequence, Sized
from typing import Literal

from flowrt.formats.assembly import Term
from flowrt_kernels.dtypes import INT64
from flowrt_kernels.ops.common.elementwise import differ
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes
from flowrt_kernels.sizes import Dim, Shape

Layout = Literal["nchw", "nhwc"]


def require_rank(rank: int, **operands: Term) -> None:
    for name, term in operands.items():
        if term.rank != rank:
            raise ValueError(f"{name} must have rank {rank}, got {term}")


def require_shape(shape: Sequence[Dim], **operands: Term | None) -> None:
    for name, term in operands.items():
        if term and (term.rank != len(shape) or any(map(differ, term.shape, shape))):
            raise ValueError(f"{name} must have shape {list(shape)}, got {term}")


def require_length(length: int, **lists: Sized | None) -> None:
    for name, items in lists.items():
        if items is not None and len(items) != length:
            raise ValueError(f"{name} must have {length} items, got {len(items)}")


def require_positive(**lists: Sequence[Dim | float] | None) -> None:
    for name, items in lists.items():
        if items and any(isinstance(item, int | float) and item <= 0 for item in items):
            raise ValueError(f"{name} must be positive, got {list(items)}")


def require_broadcasts_to(name: str, term: Term, shape: Shape) -> None:
    """`term` must broadcast to `shape` without changing it."""
    pairs = zip(reversed(term.shape), reversed(shape), strict=False)
    if term.rank > len(shape) or any(own != 1 and differ(own, wanted) for own, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got {term}")


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes) or ()
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"the shapes {listed} are incompatible: they do not broadcast") from None


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of bounds for rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [checked_axis(axis, rank) for axis in axes]
    if len(set(found)) != len(found):
        raise ValueError(f"the axes {list(axes)} hold a duplicate")
    return found


def signed(x: Term) -> Term:
    """Wide unsigned integers as int64 with the same low bits, since few runtimes support them."""
    return x.cast(INT64) if x.dtype.kind == "u" and x.dtype.itemsize > 1 else x


def to_layout(x: Term, source: str, target: str) -> Term:
    """Reorder axes that are named by letters, as from "nhwc" to "nchw"."""
    return x.transposed(map(source.index, target))


def moved_last(x: Term, axes: Sequence[int]) -> tuple[Term, list[int]]:
    """`x` with these axes at its end, and the permutation that puts them back."""
    order = [axis for axis in range(x.rank) if axis not in axes] + list(axes)
    return x.transposed(order), [order.index(axis) for axis in range(x.rank)]
