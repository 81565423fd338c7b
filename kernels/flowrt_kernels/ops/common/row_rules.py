"""Row rules that many operator families share.

A row rule lists the axes along which a node's batch may be split: see `BatchAxis`. It is only
called for a node whose inputs all have a known rank.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.registry import BatchAxis, Call

AxisRule = Callable[[Call], Iterable[BatchAxis]]


def rank_of(call: Call, index: int = 0) -> int:
    return len(call[index].shape or ())


def given(call: Call, indices: Iterable[int]) -> list[int]:
    return [index for index in indices if call.optional(index) is not None]


def aligned_axes(call: Call, indices: Iterable[int], core: int = 0) -> Iterator[BatchAxis]:
    """These inputs broadcast together, and the operator works within their last `core` axes."""
    ranks = {index: rank_of(call, index) for index in given(call, indices)}
    rank = max(ranks.values())
    for axis in range(rank - core):
        axes = {index: axis - rank + own for index, own in ranks.items() if axis >= rank - own}
        yield BatchAxis(axes, axis, broadcast=axes)


def elementwise(call: Call) -> Iterator[BatchAxis]:
    """All inputs broadcast together."""
    return aligned_axes(call, range(len(call.inputs)))


def aligned(*indices: int, core: int = 0) -> AxisRule:
    return lambda call: aligned_axes(call, indices, core)


def leading(*indices: int, broadcast: Collection[int] = ()) -> AxisRule:
    """The first axis of these inputs, and of every output."""
    return lambda call: [BatchAxis(dict.fromkeys(given(call, indices), 0), 0, broadcast)]


def axes_except(
    call: Call, axes: Iterable[int], inputs: Sequence[int] = (0,)
) -> Iterator[BatchAxis]:
    """Every axis except `axes`, for `inputs` and outputs that all have the same rank."""
    rank = rank_of(call)
    worked = {normalize_axis(axis, rank) for axis in axes}
    for axis in range(rank):
        if axis not in worked:
            yield BatchAxis(dict.fromkeys(inputs, axis), axis)


def outside_axis(call: Call) -> Iterator[BatchAxis]:
    """Every axis of the first input except the one in the attribute `axis`."""
    return axes_except(call, [call.attributes["axis"]])


def before_axis(call: Call) -> Iterator[BatchAxis]:
    """The axes before the attribute `axis`. Other inputs broadcast to the first."""
    rank = rank_of(call)
    core = rank - normalize_axis(call.attributes["axis"], rank)
    return aligned_axes(call, range(len(call.inputs)), core)


def first_input(call: Call) -> Iterator[BatchAxis]:
    """Every axis of the first input. The other inputs are parameters for the whole tensor."""
    return axes_except(call, [])


def before_last(call: Call) -> Iterator[BatchAxis]:
    """Every axis of the first input but the last, which holds a row's features."""
    return aligned_axes(call, [0], core=1)


def matrix_product(
    right: int = 1, scalars: Sequence[int] = (), columns: Sequence[int] = ()
) -> AxisRule:
    """As in MatMul of input 0 by input `right`.

    There is a batch axis only if each of the inputs `scalars` has one element, and each of
    `columns` is at most a vector. Otherwise they may hold a zero point or a scale for each row.
    """

    def rule(call: Call) -> Iterator[BatchAxis]:
        if any(call[index].size != 1 for index in given(call, scalars)):
            return
        if any(rank_of(call, index) > 1 for index in given(call, columns)):
            return
        a, b = rank_of(call), rank_of(call, right)
        if b == 1 and not columns:
            yield from before_last(call)
        elif a > 1 and b > 1:
            yield from aligned_axes(call, (0, right), core=2)
            yield BatchAxis({0: a - 2}, max(a, b) - 2)
            if not columns:
                yield BatchAxis({right: b - 1}, max(a, b) - 1)

    return rule


def general_product(addend: int = 2) -> AxisRule:
    """As in Gemm: the rows of the result."""

    def rule(call: Call) -> Iterator[BatchAxis]:
        axes = {0: 1 if call.attributes["transA"] else 0}
        if given(call, [addend]) and rank_of(call, addend) == 2:
            axes[addend] = 0
        yield BatchAxis(axes, 0, broadcast=[addend])

    return rule
