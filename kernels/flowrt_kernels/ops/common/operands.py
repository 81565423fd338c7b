"""Read and check parameter inputs (axes, sizes, indices), for kernels and shape rules."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import STRING, Array, DType
from flowrt_kernels.ops.common.shape_rules import normalize_axis, unknown_shape
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Dim, Shape, Size
from flowrt_kernels.specs import MAX_CONTENT, MAX_RANK, Spec, describe

Item = TypeVar("Item")


def integers(array: Array, name: str) -> list[int]:
    if array.ndim > 1 or array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be a list of integers, got {describe(array)}")
    values: list[int] = array.tolist() if array.ndim else [array.item()]
    return values


def scalar(array: Array, name: str) -> Any:
    if array.size != 1:
        raise ValueError(f"{name} must hold one element, got {describe(array)}")
    return array.item()


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) < len(normalized):
        raise ValueError(f"axes must be distinct, got {list(axes)} for rank {rank}")
    return normalized


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def require_shape(x: Array | None, name: str, *allowed: tuple[int, ...]) -> None:
    """An omitted input passes."""
    if x is not None and x.shape not in allowed:
        wanted = " or ".join(str(list(shape)) for shape in allowed)
        raise ValueError(f"{name} must have shape {wanted}, got {list(x.shape)}")


def channel_count(x: Array) -> int:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, got rank {x.ndim}")
    channels: int = x.shape[1]
    return channels


def require_indices(indices: Array, size: int, axis: int) -> None:
    """Indices count from either end, and never wrap further."""
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, got {describe(indices)}")
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not -size <= index < size:
                raise IndexError(f"index {index} is out of range for axis {axis} of size {size}")


def zero(dtype: DType) -> Array:
    return np.array("", STRING) if dtype == STRING else np.zeros((), dtype)


def replaced(items: Sequence[Item], index: int, *new: Item) -> tuple[Item, ...]:
    """`items`, with the one at a non-negative `index` replaced by any number of others."""
    return (*items[:index], *new, *items[index + 1 :])


def listed_dims(spec: Spec) -> Shape | None:
    """The elements of a list of sizes, each unknown if only the list's length is known."""
    if spec.dims is not None:
        return spec.dims
    length = spec.size
    return unknown_shape(length) if isinstance(length, int) and length <= MAX_RANK else None


def scalar_dim(spec: Spec) -> Dim:
    return spec.dims[0] if spec.dims else sizes.unknown()


def given_dims(call: Call, index: int, name: str, default: Shape | None = None) -> Shape | None:
    """A list that is input `index` in newer opsets and the attribute `name` in older ones."""
    spec = call.optional(index)
    if spec is not None:
        return listed_dims(spec)
    attribute = call.attributes.get(name)
    return default if attribute is None else tuple(attribute)


def fixed(dims: Shape | None) -> list[int] | None:
    """`dims`, if none of them is symbolic."""
    numbers = [dim for dim in dims or () if not isinstance(dim, Size)]
    return numbers if dims is not None and len(numbers) == len(dims) else None


def with_elements(dtype: DType | None, elements: Array) -> Spec:
    """The spec of a tensor, from an object array of its integers and sizes."""
    if dtype is None or elements.size > MAX_CONTENT:
        return Spec(dtype, elements.shape)
    if any(sizes.symbols(element) for element in elements.flat):
        return Spec(dtype, elements.shape, elements)
    return Spec.of(elements.astype(dtype))


def propagate(result: Spec, kernel: Callable[..., Array], *sources: Spec) -> Spec:
    """Give `result` symbolic content, by running a kernel that only moves elements."""
    contents = [source.content for source in sources if source.content is not None]
    small = isinstance(result.size, int) and result.size <= MAX_CONTENT
    if not small or len(contents) < len(sources) or all(c.dtype != object for c in contents):
        return result
    return with_elements(result.dtype, kernel(*(content.astype(object) for content in contents)))


def propagate_reshaped(source: Spec, shape: Shape | None) -> Spec:
    """The spec of `source`'s elements, in their order, under another shape."""
    return propagate(
        Spec(source.dtype, shape), lambda content: content.reshape(fixed(shape)), source
    )


def require_sizes(dims: Sequence[Dim], name: str = "the shape") -> None:
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ValueError(f"{name} must have no negative entry, got {list(dims)}")
