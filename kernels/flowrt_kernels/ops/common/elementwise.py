"""What elementwise operators share: type checks, broadcasting and symbolic content."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array, DType, display_name
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.common.row_rules import elementwise
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes, like_input
from flowrt_kernels.registry import Call, Infer, op
from flowrt_kernels.sizes import Dim, Shape, Size
from flowrt_kernels.specs import MAX_CONTENT, Spec

SIZE_TYPES = (np.dtype(np.int64), np.dtype(np.int32))

# One element of symbolic content from the matching input elements, or None if it is not known.
Element = Callable[..., "Dim | None"]
Rule = Callable[[Call], Spec]

elementwise_op = partial(op, kind="elementwise", rows=elementwise)


def common_type(*dtypes: DType | None) -> DType | None:
    """The one type that the known ones share. ONNX never promotes."""
    known = list(dict.fromkeys(dtype for dtype in dtypes if dtype is not None))
    if len(known) > 1:
        names = " and ".join(map(display_name, known))
        raise ValueError(f"the inputs must have one type, got {names}; insert a Cast")
    return known[0] if known else None


def type_of(*specs: Spec | None) -> DType | None:
    return common_type(*(spec.dtype for spec in specs if spec is not None))


def require_float(dtype: DType | None) -> None:
    if dtype is not None and not is_float(dtype):
        raise ValueError(f"the input must be floating-point, got {display_name(dtype)}")


def like_float_input(call: Call) -> Spec:
    require_float(call[0].dtype)
    return like_input(call)


def same_type_broadcast(call: Call) -> Spec:
    specs = [call[index] for index in range(max(len(call.inputs), 1))]
    dtype = common_type(*(spec.dtype for spec in specs))
    return Spec(dtype, broadcast_shapes(*(spec.shape for spec in specs)))


def check_broadcast(name: str, shape: Shape | None, target: Shape | None) -> None:
    """Raise if `shape` cannot broadcast to `target` without enlarging it."""
    if shape is None or target is None:
        return
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(size != 1 and differ(size, full) for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {list(target)}, got {list(shape)}")


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are both fixed, and not the same."""
    return not isinstance(a, Size) and not isinstance(b, Size) and a != b


def with_content(spec: Spec, elements: Sequence[Dim | None]) -> Spec:
    """`spec` with this flat content, unless an element is unknown or its type cannot hold it."""
    if spec.dtype is None or spec.static_shape is None or any(e is None for e in elements):
        return spec
    fixed = [e for e in elements if isinstance(e, int)]
    if spec.dtype.kind == "i":
        limits = np.iinfo(spec.dtype)
        if not all(limits.min <= e <= limits.max for e in fixed):
            return spec
    dtype = spec.dtype if len(fixed) == len(elements) else object
    return replace(spec, content=np.array(elements, dtype).reshape(spec.static_shape))


def propagating(element: Element, rule: Rule = same_type_broadcast) -> Rule:
    """Extend a shape rule to compute on symbolic sizes, so that a Reshape's target stays known."""

    def infer(call: Call) -> Spec:
        spec = rule(call)
        contents = [s.content for s in call.inputs if s is not None and s.content is not None]
        if len(contents) < len(call.inputs) or all(c.dtype != object for c in contents):
            return spec
        stretched = np.broadcast_arrays(*contents)
        if stretched[0].size > MAX_CONTENT or call[len(contents) - 1].dtype not in SIZE_TYPES:
            return spec
        columns = zip(*(content.ravel().tolist() for content in stretched), strict=True)
        return with_content(spec, [element(*column) for column in columns])

    return infer


def declare_unary(
    name: str, function: Callable[[Array], Any], infer: Infer = like_input, since: int = 1
) -> None:
    elementwise_op(name, infer=infer, since=since)(lambda x, /: np.asarray(function(x)))


def declare_binary(
    name: str, function: Callable[[Array, Array], Any], infer: Infer, since: int = 7
) -> None:
    """Declare an operator on two tensors of one type."""

    @elementwise_op(name, infer=infer, since=since)
    def kernel(a: Array, b: Array, /) -> Array:
        if a.dtype != b.dtype:
            common_type(a.dtype, b.dtype)
        return np.asarray(function(a, b))


def declare_axis_broadcast(
    name: str, function: Callable[[Array, Array], Any], infer: Infer = like_input
) -> None:
    """Declare the form before opset 7, in which B lines up with A from `axis` onwards."""

    @op(name, infer=infer)
    def kernel(a: Array, b: Array, /, *, axis: int | None = None, broadcast: int = 0) -> Array:
        common_type(a.dtype, b.dtype)
        if broadcast and axis is not None and b.size != 1:
            spare = a.ndim - b.ndim - (axis + a.ndim if axis < 0 else axis)
            if not 0 <= spare <= a.ndim - b.ndim:
                raise ValueError(f"B does not fit in A from axis {axis}")
            b = b.reshape(b.shape + (1,) * spare)
        check_broadcast("B", b.shape, a.shape)
        return np.asarray(function(a, b))
