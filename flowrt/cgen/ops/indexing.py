"""Reading and writing at indices that may be known only at run time. All are checked first."""

import numpy as np

from flowrt.cgen.elements import INT32, Unsupported, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.pointwise import binary_formula
from flowrt.cgen.step import RESULT, Loop, Step, common_shape
from flowrt.cgen.tensor import Gathered, Tensor, constant, gathered, positions
from flowrt_kernels.dtypes import INT64
from flowrt_kernels.ops.common.operands import require_choice, require_indices
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.common.shape_rules import normalize_axis

_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def checked(emit: Emitter, indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Check indices into an axis of `x` at run time, and make negative ones positive."""
    size = x.shape[axis]
    if (known := indices.values) is not None:
        require_indices(known, size, axis)
        return constant(np.where(known < 0, known + size, known), INT32, indices.buffer.label)
    emit.require("index >= -size && index < size", "BAD_INDEX", index=indices, size=size)
    return emit.map("index < 0 ? index + size : index", INT32, index=indices, size=size)


def require_lengths(emit: Emitter, lengths: Tensor, most: int) -> None:
    emit.require("length >= 0 && length <= most", "BAD_INDEX", length=lengths, most=most)


@lowers("Gather")
def gather(emit: Emitter, op: Op, x: Tensor, indices: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.rank)
    indices = checked(emit, indices, x, axis)
    if indices.rank == 0 and indices.values is not None:
        return x.along(axis, indices.values.item())
    after = x.rank - 1 - axis
    spaced = x[*[slice(None)] * (axis + 1), *[None] * indices.rank]
    base, moves = gathered(spaced, {axis: indices.unsqueeze(after)})
    result = emit.empty(op.shape, op.dtype)
    emit.assign(result, "x", x=Gathered(base.without(axis), moves))
    return result


def at_elements(emit: Emitter, x: Tensor, indices: Tensor, axis: int) -> Gathered:
    """GatherElements' indexing: `indices` on one axis, and their own position on the others."""
    axis = normalize_axis(axis, x.rank)
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.rank != x.rank or any(a != axis and own > most for a, (own, most) in sizes):
        raise ValueError(f"indices must have the data's rank, and fit it except on axis {axis}")
    part = x[*(slice(None if a == axis else size) for a, size in enumerate(indices.shape))]
    return gathered(part, {axis: checked(emit, indices, x, axis)})


@lowers("GatherElements")
def gather_elements(emit: Emitter, op: Op, x: Tensor, indices: Tensor) -> Tensor:
    return emit.map("x", x.dtype, x=at_elements(emit, x, indices, op["axis"]))


def _at_tuples(emit: Emitter, x: Tensor, indices: Tensor, batch: int = 0) -> Gathered:
    """The slices whose coordinates lie along the last axis of `indices`."""
    count = indices.shape[-1]
    after = x.rank - batch - count
    coordinates = {
        axis: checked(emit, indices[..., axis - batch], x, axis).unsqueeze(after)
        for axis in range(batch, batch + count)
    }
    spaced = x[*[slice(None)] * (batch + count), *[None] * (indices.rank - 1 - batch)]
    base, moves = gathered(spaced, coordinates)
    base = base.without(*coordinates).broadcast_to(indices.shape[:-1] + x.shape[batch + count :])
    return Gathered(base, moves)


@lowers("GatherND")
def gather_nd(emit: Emitter, op: Op, x: Tensor, indices: Tensor) -> Tensor:
    return emit.map("x", x.dtype, x=_at_tuples(emit, x, indices, op["batch_dims"]))


@lowers("Scatter", "ScatterElements", "ScatterND")
def scatter(emit: Emitter, op: Op, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    reduction = op["reduction"]
    if reduction == "mean":
        raise Unsupported("C export lacks the reduction 'mean'")
    require_choice("reduction", reduction, ("none", *_REDUCTIONS))
    result = emit.empty(x.shape, x.dtype if reduction == "none" else wide(x.dtype))
    emit.assign(result, "x", x=x)
    if op.name == "ScatterND":
        target = _at_tuples(emit, result, indices)
    else:
        target = at_elements(emit, result, indices, op["axis"])
    if updates.shape != common_shape([target]):
        raise ValueError(f"updates must have the shape {list(common_shape([target]))}")
    if reduction == "none":
        emit.assign(target, "x", x=updates)
    else:
        emit.assign(target, binary_formula(_REDUCTIONS[reduction], x.dtype), a=target, b=updates)
    return emit.cast(result, x.dtype)


@lowers("TensorScatter")
def tensor_scatter(
    emit: Emitter, op: Op, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    require_choice("mode", op["mode"], ("linear", "circular"))
    axis = normalize_axis(op["axis"], cache.rank)
    capacity, length = cache.shape[axis], update.shape[axis]
    if axis == 0 or length > capacity:
        raise ValueError("the update must fit the cache, along an axis other than the batch")
    starts = (starts or constant([0], INT64)).unsqueeze(cache.rank - 1)
    if op["mode"] == "linear":
        require_lengths(emit, starts, capacity - length)
    steps = positions(length).unsqueeze(cache.rank - 1 - axis)
    formula = "(floored_rest(start, capacity) + step) % capacity"
    places = emit.map(formula, INT32, start=starts, step=steps, capacity=max(capacity, 1))
    result = emit.copy(cache)
    emit.assign(gathered(result, {axis: places}), "x", x=update)
    return result


@lowers("OneHot")
def one_hot(emit: Emitter, op: Op, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], indices.rank + 1)
    count = op.shape[axis]
    off, on = (emit.reshape(values, (2,))[index] for index in (0, 1))
    return emit.map(
        "index == label || index == label - wrap ? on : off",
        op.dtype,
        index=emit.cast(indices, INT64)[*[slice(None)] * axis, None],
        label=positions(count).unsqueeze(indices.rank - axis),
        wrap=count if op.since >= 11 else 0,
        on=on,
        off=off,
    )


@lowers("ReverseSequence")
def reverse_sequence(emit: Emitter, op: Op, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = op["batch_axis"], op["time_axis"]
    if {batch, time} != {0, 1} or x.rank < 2:
        raise ValueError("batch_axis and time_axis must be the input's first two axes")
    require_lengths(emit, lengths, x.shape[time])
    sources = emit.map(
        "step < length ? length - 1 - step : step",
        INT32,
        step=positions(x.shape[time]).unsqueeze(x.rank - 1 - time),
        length=lengths.unsqueeze(x.rank - 1 - batch),
    )
    return emit.map("x", x.dtype, x=gathered(x, {time: sources}))


@lowers("TopK")
def top_k(emit: Emitter, op: Op, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis = normalize_axis(op["axis"], x.rank)
    if op.shape[axis] > x.shape[axis]:
        raise ValueError(f"k must be at most the axis's size, {x.shape[axis]}")
    indices = emit.empty(op.shape, INT64)
    if indices.size:
        rows = {"x": x.along(axis, slice(1)), RESULT: indices.along(axis, slice(1))}
        step = Step(rows["x"].shape, rows)
        first, second = ("{0}", "{1}") if op.attributes.get("largest", 1) else ("{1}", "{0}")
        beats = f"ranks_above({first}, {second})" if is_float(x.dtype) else f"{first} > {second}"
        emit.program.call(
            step,
            "top_k.c",
            outer=step.loops(range(x.rank), "i"),
            place=Loop("place", op.shape[axis], {RESULT: indices.strides[axis]}),
            candidate=Loop("k", x.shape[axis], {"x": x.strides[axis]}),
            beats=step.formula(beats),
        )
    return [emit.map("x", x.dtype, x=gathered(x, {axis: indices})), indices]
