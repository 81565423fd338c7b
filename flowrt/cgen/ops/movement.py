"""Operators that move elements in a fixed pattern. Most are views, and cost nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from flowrt.cgen.elements import INT32, Unsupported
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.tensor import Gathered, Shape, Tensor, constant, gathered, positions
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import distinct_axes
from flowrt_kernels.ops.common.precision import is_float


def take(x: Tensor, cells: Mapping[int, Array]) -> Gathered:
    """`x` at fixed positions along some of its axes."""
    tables = {
        axis: constant(table, INT32, "cells").unsqueeze(x.rank - 1 - axis)
        for axis, table in cells.items()
    }
    return gathered(x, tables)


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(emit: Emitter, op: Op, x: Tensor, target: Tensor | None = None) -> Tensor:
    return emit.reshape(x, op.shape)


@lowers("Expand")
def expand(emit: Emitter, op: Op, x: Tensor, shape: Tensor) -> Tensor:
    shape.as_const("the shape")
    return x.broadcast_to(op.shape)


@lowers("ConstantOfShape")
def constant_of_shape(emit: Emitter, op: Op, shape: Tensor) -> Tensor:
    fill = constant(0 if op["value"] is None else op["value"], op.dtype)
    return fill.reshape().broadcast_to(op.shape)


@lowers("Shape", "Size", "flowrt.Sizes")
def sizes(emit: Emitter, op: Op, *sources: Tensor) -> Tensor:
    kernel = op.node.operator.bind(op.node.attributes, 1, list)
    return constant(kernel(*(np.broadcast_to(False, x.shape) for x in sources)))


@lowers("Range")
def range_(emit: Emitter, op: Op, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    formula = "step * delta + start" if is_float(op.dtype) else "(uint64_t)step * delta + start"
    steps = positions(op.shape[0])
    return emit.map(formula, op.dtype, step=steps, delta=delta.reshape(), start=start.reshape())


@lowers("Slice", "Split", "Transpose")
def view(emit: Emitter, op: Op, x: Tensor, *rest: Tensor | None) -> Sequence[Tensor]:
    """The operator's NumPy kernel makes the views."""
    arrays = [given.as_const("every input but the first") if given else None for given in rest]
    kernel = op.node.operator.bind(op.node.attributes, len(op.outputs), lambda: [None, *arrays])

    def change(array: Array) -> Sequence[Array]:
        result = kernel(array, *arrays)
        return result if isinstance(result, tuple) else [result]

    if (views := x.views(change)) is None:
        raise Unsupported("its result is not a view of its input")
    return views


@lowers("Dropout")
def dropout(
    emit: Emitter, op: Op, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> list[Tensor]:
    if training and training.as_const("training_mode").any():
        raise Unsupported("in training it is random")
    masks = [constant(1, spec.dtype).broadcast_to(x.shape) for spec in op.outputs[1:] if spec.dtype]
    return [x, *masks]


@lowers("Concat")
def concat(emit: Emitter, op: Op, *parts: Tensor) -> Tensor:
    return emit.concatenate(parts, op["axis"])


@lowers("Tile")
def tile(emit: Emitter, op: Op, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(repeats.as_const("repeats").tolist(), x.shape, strict=True))
    spaced = x.reshape(*(size for _, own in pairs for size in (1, own)))
    tiled = spaced.broadcast_to(tuple(size for pair in pairs for size in pair))
    return emit.reshape(tiled, op.shape)


@lowers("DepthToSpace")
def depth_to_space(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    (batch, _, height, width), block, depth = x.shape, op["blocksize"], op.shape[1]
    if op["mode"] == "DCR":
        blocks = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return emit.reshape(blocks, op.shape)


@lowers("SpaceToDepth")
def space_to_depth(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    (rows, columns), block = op.shape[2:], op["blocksize"]
    blocks = x.reshape(*x.shape[:2], rows, block, columns, block)
    order = (0, 3, 5, 1, 2, 4) if op["mode"] == "DCR" else (0, 1, 3, 5, 2, 4)
    return emit.reshape(blocks.transpose(*order), op.shape)


@lowers("Pad")
def pad(
    emit: Emitter,
    op: Op,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = pads.as_const("pads").tolist() if pads else op["pads"]
    chosen = distinct_axes(axes.as_const("axes").tolist() if axes else range(x.rank), x.rank)
    before = dict(zip(chosen, amounts, strict=False))
    fill = value.reshape() if value and value.size else None
    fill = fill or constant(op.attributes.get("value", 0), x.dtype)
    return _padded(emit, x, [before.get(a, 0) for a in range(x.rank)], op.shape, op["mode"], fill)


@lowers("CenterCropPad")
def center_crop_pad(emit: Emitter, op: Op, x: Tensor, shape: Tensor) -> Tensor:
    before = [int((new - old) / 2) for old, new in zip(x.shape, op.shape, strict=True)]
    return _padded(emit, x, before, op.shape, "constant", constant(0, x.dtype))


def _padded(
    emit: Emitter, x: Tensor, before: Sequence[int], shape: Shape, mode: str, fill: Tensor
) -> Tensor:
    """Negative pads crop first. Positive ones are then filled from what remains."""
    after = [new - old - low for new, old, low in zip(shape, x.shape, before, strict=True)]
    borders = list(zip(before, after, strict=True))
    kept = x[*(slice(max(-low, 0), min(high, 0) or None) for low, high in borders)]
    added = [(max(low, 0), max(high, 0)) for low, high in borders]
    if 0 in shape or (mode == "constant" and not kept.size):
        return fill.broadcast_to(shape)
    if mode == "constant":
        return emit.pad(kept, added, fill)
    cells = {
        axis: np.pad(np.arange(size), border, mode)  # type: ignore[call-overload]
        for axis, (size, border) in enumerate(zip(kept.shape, added, strict=True))
        if any(border)
    }
    return emit.map("x", x.dtype, x=take(kept, cells))


@lowers("Trilu")
def trilu(emit: Emitter, op: Op, x: Tensor, k: Tensor | None = None) -> Tensor:
    rows, columns = map(positions, x.shape[-2:])
    formula = f"column - row {'>=' if op['upper'] else '<='} k ? x : 0"
    diagonal = k.reshape() if k else 0
    return emit.map(formula, x.dtype, x=x, row=rows[:, None], column=columns, k=diagonal)


@lowers("EyeLike")
def eye_like(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    rows, columns = map(positions, x.shape)
    return emit.map("column - row == k", op.dtype, row=rows[:, None], column=columns, k=op["k"])
