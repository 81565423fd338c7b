"""Sums of products, in tiles that a compiler keeps in vector registers.

Matrix products and convolutions of every rank are this one step, on different views. The lanes of
a vector are separate sums, so vectorizing it reorders no addition and needs no -ffast-math.
"""

import math
from dataclasses import replace

import numpy as np

from flowrt.cgen.elements import FLOAT64, element
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.step import RESULT, Loop, Operand, Step
from flowrt.cgen.tensor import Tensor, constant
from flowrt_kernels.ops.common.summation import LONGEST_PRODUCT

# 4 x 16 sums fill half of AVX2's registers or of NEON's, and leave the rest for the operands.
_ROWS, _COLUMNS = 4, 16


def contract(
    emit: Emitter, result: Tensor, a: Tensor, b: Tensor, finish: str, /, **operands: Operand
) -> None:
    """Sum a * b over the axes that `result` lacks into `total`, and store the formula `finish`.

    `a` and `b` have one rank and broadcast. Vectors run along the result's last axis. The other
    operands broadcast to the result, and one named `b_zero` is subtracted from `b`.
    """
    if not result.size:
        return
    column, depth = result.rank - 1, a.rank - result.rank
    shape = result.shape + np.broadcast_shapes(a.shape[result.rank :], b.shape[result.rank :])
    width = _tile_width(shape[column])
    panels = _panels(b, column, width)
    is_scattered = b.shape[column] > 1 and b.strides[column] != 1
    if panels is None and is_scattered and b.size < math.prod(shape):
        b = emit.copy(b, [*(axis for axis in range(b.rank) if axis != column), column])
    has_32_bits = b.dtype.kind in "iu" and b.dtype.itemsize <= 4
    total = np.dtype(np.uint32) if has_32_bits else emit.accumulator(a.dtype)
    if total.kind == "f" and math.prod(shape[result.rank :]) > LONGEST_PRODUCT:
        total = FLOAT64
    lifted = {
        name: value.unsqueeze(depth) if isinstance(value, Tensor) else value
        for name, value in {**operands, RESULT: result}.items()
    }
    step = Step(shape, {"a": a, "b": b if panels is None else panels[0], **lifted}, total)
    _call(emit, step, column, width, panels[1] if panels else 0, element(total).working, finish)


def _tile_width(columns: int) -> int:
    """A power of two. It is halved where the last tile would repeat much of the one before."""
    repeated = -columns % _COLUMNS
    widest = _COLUMNS if 8 * repeated <= columns else _COLUMNS // 2
    return min(widest, 1 << (columns.bit_length() - 1))


def _panels(b: Tensor, column: int, width: int) -> tuple[Tensor, int] | None:
    """Pack a constant into panels of `width` columns, in the order that the step reads them.

    Returns a view of the first column, and the stride between panels. The last one may overlap.
    """
    values, columns = b.values, b.shape[column]
    if values is None or columns == 1 or b.buffer.size <= 1:
        return None
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    packed = np.moveaxis(values.take(starts[:, None] + np.arange(width), column), column + 1, -1)
    tensor = constant(packed, label=b.buffer.label)[..., 0]
    return tensor.along(column, slice(1)), tensor.strides[column]


def _call(
    emit: Emitter, step: Step, column: int, width: int, panel_stride: int, total: str, finish: str
) -> None:
    loops = step.loops(range(column), "i")
    sharing = [loop for loop in loops if not loop.strides["b"] and not loop.strides.get("b_zero")]
    outer = [loop for loop in loops if loop not in sharing]
    no_strides = dict.fromkeys(step.tensors, 0)
    rows = sharing.pop() if sharing else Loop("", 1, no_strides)
    across = step.strides(column)
    emit.program.call(
        step,
        "product.c",
        outer=outer,
        sharing=sharing,
        summed=step.loops(range(column + 1, len(step.shape)), "k"),
        panel=Loop("panel", -(-step.shape[column] // width), {**no_strides, "b": panel_stride}),
        column=Loop("column", step.shape[column], across),
        lane=Loop("j", width, {**across, "b": 1} if panel_stride else across),
        row=rows._replace(counter="row"),
        line=Loop("i", min(rows.size, _ROWS), rows.strides),
        total=total,
        finish=finish,
    )


def matmul(
    emit: Emitter, result: Tensor, a: Tensor, b: Tensor, finish: str = "total", /, **more: Operand
) -> Tensor:
    """`result`, filled with `finish` of the products of matrices whose leading axes broadcast."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"inner dimensions must match, got {a.shape[-1]} and {b.shape[-2]}")
    left = _of_rank(a[..., None, :], result.rank + 1)
    right = _of_rank(b.swap()[..., None, :, :], result.rank + 1)
    contract(emit, result, left, right, finish, **more)
    return result


def _of_rank(x: Tensor, rank: int) -> Tensor:
    extra = rank - x.rank
    return replace(x, shape=(1,) * extra + x.shape, strides=(0,) * extra + x.strides)
