"""Any integer convolution, as a matrix product with a row for each output pixel."""

import math

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import LANES, Bytes, Int32s
from flowrt_kernels.simd.kernels.convolution.windows import CHANNELS_LAST
from flowrt_kernels.simd.kernels.products.gemm import product_work
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.packing import EXTRA_ROWS, PackedCodes, pack_codes
from flowrt_kernels.simd.kernels.quantized.patches import (
    CodeWindows,
    code_windows,
    copy_patches,
    unsigned_zero,
)
from flowrt_kernels.simd.kernels.quantized.requantize import Output, OutputViews
from flowrt_kernels.simd.kernels.quantized.tile import (
    CodeRows,
    multiply_panel,
    needs_preparing,
    prepare_rows,
    prepared_pitch,
)
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A block of patches is multiplied by every panel, so it had best fit half of a 32 KiB L1 cache.
_BLOCK_BYTES = 16_384
_LEAST_BLOCK, _MOST_BLOCK = 60, 192
_ENOUGH_JOBS = 48


def pack_direct(w: Array, zero: Array, groups: int) -> PackedCodes:
    """Groups too narrow to fill a vector are merged, with weights of zero between them."""
    filters, channels = w.shape[:2]
    w, columns = w.reshape(filters, channels, -1), filters // groups
    merged = max(n for n in range(1, max(LANES // columns, 1) + 1) if groups % n == 0)
    if merged == 1:
        return pack_codes(w, zero, groups)
    wide = np.empty((filters, merged, *w.shape[1:]), w.dtype)
    wide[...] = zero.reshape(-1, 1, 1, 1)
    wide[np.arange(filters), np.arange(filters) // columns % merged] = w
    return pack_codes(wide.reshape(filters, merged * channels, -1), zero, groups // merged)


def convolve_directly(
    weights: PackedCodes,
    tape: Tape,
    x: View,
    zero: View | None,
    window: Window,
    grid: WindowGrid,
    bias: View | None,
    output: OutputViews,
) -> None:
    pixels, depth = math.prod(output.result.shape[:-1]), weights.depth
    panels = weights.groups * -(-weights.columns // PANEL)
    wanted = min(_BLOCK_BYTES // depth, _MOST_BLOCK, pixels * panels // _ENOUGH_JOBS)
    blocks = -(-pixels // max(wanted, _LEAST_BLOCK))
    rows = None
    is_pointwise = math.prod(window.kernel + window.strides) == 1 and not any(window.pads)
    if is_pointwise and x.dtype == np.uint8 and not needs_preparing(weights):
        rows = x.transpose(CHANNELS_LAST[x.ndim]).reshaped((pixels, x.shape[1]))
    pitch = rows.strides[0] if rows else prepared_pitch(depth)
    tape.call(
        _direct,
        blocks * panels,
        code_windows(x, zero, window, grid),
        (rows is not None, pitch, tape.scratch(0 if rows else (pixels // blocks + 3) * pitch // 4)),
        (tape.constant(weights.panels), weights.groups, depth, weights.columns),
        (weights.has_zero_points, bias, pixels, blocks, output.arguments),
        work=product_work(pixels, depth // 4, panels * PANEL),
    )


@kernel
def _direct(
    lo: int,
    hi: int,
    thread: int,
    windows: CodeWindows,
    in_place: bool,
    pitch: int,
    scratch: Scratch,
    weights: Int32s,
    groups: int,
    depth: int,
    columns: int,
    has_zero_points: bool,
    bias: Int32s,
    pixels: int,
    blocks: int,
    output: Output,
) -> None:
    """A job is one block of pixels times one panel. A group has `columns`."""
    words, across, pairs = -(-depth // 4), -(-columns // PANEL), -(-pixels // 2)
    channels, panels = depth // (windows.rows.taps * windows.columns.taps), groups * across
    panel_words, zero = (words + EXTRA_ROWS) * PANEL, unsigned_zero(windows)
    for job in range(lo, hi):
        block, panel = job // panels, job % panels
        group, column = panel // across, panel % across * PANEL
        first = pairs * block // blocks * 2
        count = min(pairs * (block + 1) // blocks * 2, pixels) - first
        start = windows.x + first * pitch + group * channels
        start = start if in_place else Bytes(thread_scratch(scratch, thread))
        rows = CodeRows(start, pitch, words, zero, has_zero_points)
        if not in_place and (job == lo or column == 0):
            copy_patches(windows, group * channels, channels, first, count, rows)
            prepare_rows(rows, count, depth)
        multiply_panel(
            rows,
            count,
            weights + panel * panel_words,
            weights + (panel + 1) % panels * panel_words,
            bias,
            output,
            (first, group * columns + column),
            min(PANEL, columns - column),
        )
