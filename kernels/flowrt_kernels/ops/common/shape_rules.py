"""Shape rules that many operator families share."""

from collections.abc import Callable
from functools import reduce
from itertools import zip_longest

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import DType, from_code
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec


def like_input(call: Call) -> Spec:
    """The first input's type and shape."""
    return Spec(call[0].dtype, call[0].shape)


def like_input_as(dtype: DType) -> Callable[[Call], Spec]:
    return lambda call: Spec(dtype, call[0].shape)


def like_input_or_dtype(call: Call) -> Spec:
    """The first input's shape, and its type unless the attribute `dtype` gives another."""
    code = call.attributes["dtype"]
    return Spec(call[0].dtype if code is None else from_code(code), call[0].shape)


def broadcasting(call: Call) -> Spec:
    """The first input's type, and the shape that all inputs broadcast to."""
    return Spec(call[0].dtype, broadcast_shapes(*(s.shape for s in call.inputs if s is not None)))


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    known = [shape[::-1] for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    axes = zip_longest(*known, fillvalue=1)
    return tuple(reduce(sizes.broadcast, dims) for dims in axes)[::-1]


def unknown_shape(rank: int | None) -> Shape | None:
    return None if rank is None else tuple(sizes.unknown() for _ in range(rank))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
