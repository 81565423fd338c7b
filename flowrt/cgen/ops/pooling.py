"""Pooling over sliding windows and over whole images."""

import math
from collections.abc import Sequence

import numpy as np

from flowrt.cgen.elements import FLOAT64, lowest
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.indexing import require_lengths
from flowrt.cgen.ops.reductions import extreme
from flowrt.cgen.ops.windows import pool_patches
from flowrt.cgen.tensor import Gathered, Tensor, constant, gathered, positions
from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.spatial.pooling import cells_per_window
from flowrt_kernels.ops.spatial.windows import Window


def _windows(
    emit: Emitter, op: Op, x: Tensor, fill: np.generic | int
) -> tuple[Tensor | Gathered, range]:
    """The windows, and the axes that run within one."""
    if "Global" in op.name:
        return x, range(2, x.rank)
    window = Window.from_attributes(op.attributes)
    return pool_patches(emit, x, window, fill), range(x.rank, x.rank + window.rank)


@lowers("MaxPool", "GlobalMaxPool")
def max_pool(emit: Emitter, op: Op, x: Tensor) -> list[Tensor]:
    windows, axes = _windows(emit, op, x, lowest(x.dtype))
    peaks = extreme(emit, windows, axes)
    results = [peaks]
    if len(op.outputs) > 1:
        results.append(_first_at_peak(emit, op, x, windows, peaks, axes))
    return [result.reshape(*op.shape) for result in results]


def _first_at_peak(
    emit: Emitter, op: Op, x: Tensor, windows: Tensor | Gathered, peaks: Tensor, axes: Sequence[int]
) -> Tensor:
    """The index of each window's first maximum. Padding has index -1, and never wins a tie."""
    spatial, planes = x.shape[2:], math.prod(x.shape[:2])
    cells = positions(math.prod(spatial))
    if op["storage_order"]:
        cells = cells.reshape(*spatial[::-1]).transpose(*reversed(range(len(spatial))))
    at_peak = "x == peak || isnan(x)" if is_float(x.dtype) else "x == peak"
    numbers, _ = _windows(emit, op, cells.reshape(1, 1, *spatial), -1)
    return emit.fold(
        axes,
        np.int64(-1),
        f"total < 0 && ({at_peak}) ? number : total",
        INT64,
        "total < 0 ? total : total + plane * cells",
        x=windows,
        peak=peaks,
        number=numbers,
        plane=positions(planes).reshape(*x.shape[:2]).unsqueeze(peaks.rank - 2),
        cells=cells.size,
    )


@lowers("MaxUnpool")
def max_unpool(
    emit: Emitter, op: Op, x: Tensor, indices: Tensor, shape: Tensor | None = None
) -> Tensor:
    cells = emit.empty((math.prod(op.shape),), op.dtype)
    require_lengths(emit, indices, cells.size - 1)
    emit.assign(cells, "fill", fill=0)
    emit.assign(gathered(cells, {0: indices}), "x", x=x)
    return cells.reshape(*op.shape)


@lowers("AveragePool", "GlobalAveragePool")
def average(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    windows, axes = _windows(emit, op, x, 0)
    if "Global" not in op.name:
        window = Window.from_attributes(op.attributes)
        cells = cells_per_window(window, x.shape[2:], bool(op["count_include_pad"]))
        count = constant(cells, FLOAT32, "divisors").unsqueeze(window.rank)
    else:
        count = constant(math.prod(x.shape[2:]), INT64)
    means = emit.sum(axes, "x", x.dtype, "total / count", x=windows, count=count)
    return means.reshape(*means.shape[: x.rank])


@lowers("LpPool", "GlobalLpPool")
def lp_pool(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    if op["p"] <= 0:
        raise ValueError(f"p must be positive, got {op['p']}")
    windows, axes = _windows(emit, op, x, 0)
    # Each window is divided by its largest cell, so that no power overflows and not all vanish.
    zero, usable = FLOAT64.type(0), "total > 0 && !isinf(total) ? total : 1"
    scale = emit.fold(axes, zero, "fabs(x) > total ? fabs(x) : total", FLOAT64, usable, x=windows)
    update, finish = "total + pow(fabs(x) / scale, p)", "scale * pow(total, 1 / p)"
    pooled = emit.fold(
        axes, zero, update, op.dtype, finish, x=windows, scale=scale, p=float(op["p"])
    )
    return pooled.reshape(*op.shape)
