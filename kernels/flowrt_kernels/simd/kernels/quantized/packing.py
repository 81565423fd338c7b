"""Lays out 8-bit weights for `tile`, as panels of words that hold four steps of one column."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    add_byte_products,
    load_bytes,
    load_integers,
    store_integers,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Bytes, Int32s, Ints, address_of
from flowrt_kernels.simd.kernels.movement.copy import offsets_at
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.requantize import sign_flip
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View, merge_axes

EXTRA_ROWS = 2
"""After its words, a panel has `-sum(w - q)` and `-q` for each column, whose zero point is `q`."""


@dataclass(frozen=True, slots=True)
class PackedCodes:
    """For each of the `groups`, the panels of a signed `depth` by `columns` matrix."""

    panels: Array
    groups: int
    depth: int
    columns: int
    has_zero_points: bool

    def __reduce__(self) -> str:
        raise TypeError("packed weights suit one processor: send the codes and pack them there")


def pack_codes(w: Array, zero: Array, groups: int = 1) -> PackedCodes:
    """Pack [groups * columns, channels, taps], so that the depth goes through a tap at a time.

    `zero` is one code, or one for each column.
    """
    filters, channels, taps = w.shape
    columns, depth = filters // groups, channels * taps
    zeros = np.broadcast_to(zero.astype(w.dtype).ravel(), filters).reshape(groups, columns)
    panels = memory.aligned(groups * panel_words(depth, columns), INT32)
    tape = Tape()
    source = tape.constant(w.reshape(groups, columns, channels, taps))
    pack_panels(tape, source, tape.constant(zeros), tape.constant(panels))
    tape.finish([]).run([])
    is_centered = (zeros == 128 - sign_flip(w.dtype)).all()
    return PackedCodes(panels, groups, depth, columns, not is_centered)


def pack_matrix(w: Array, zero: Array) -> PackedCodes:
    """The same for [depth, columns]."""
    return pack_codes(w.T[..., None], zero)


def panel_words(depth: int, columns: int) -> int:
    """The size of one matrix's panels."""
    return (-(-depth // 4) + EXTRA_ROWS) * memory.round_up(columns, PANEL)


def pack_panels(tape: Tape, w: View, zeros: View | None, panels: View) -> None:
    """Fill `panels` from [..., columns, channels, taps], whose zero points are [..., columns]."""
    stack, (columns, channels, taps) = w.shape[:-3], w.shape[-3:]
    zero_strides = zeros.strides if zeros else (0,) * (len(stack) + 1)
    loops = merge_axes(stack, w.strides[:-3], zero_strides[:-1])
    tape.call(
        _pack,
        math.prod(stack) * -(-columns // PANEL),
        (w.strides[-3:], channels, taps, 128 - sign_flip(w.dtype)),
        (w, zeros, zero_strides[-1], columns),
        (tape.table([number for loop in reversed(loops) for number in loop]), len(loops)),
        (panels, tape.scratch(-(-channels * taps // 4))),
        work=w.size,
    )


class _Layout(NamedTuple):
    column_stride: int
    channel_stride: int
    tap_stride: int
    channels: int
    taps: int
    flip: int  # XOR with this makes a code signed.


@kernel
def _pack(
    lo: int,
    hi: int,
    thread: int,
    layout: _Layout,
    w: Bytes,
    zeros: Bytes,
    zero_stride: int,
    columns: int,
    loops: Ints,
    loop_count: int,
    panels: Int32s,
    scratch: Scratch,
) -> None:
    """A job is a panel."""
    depth, across = layout.channels * layout.taps, -(-columns // PANEL)
    words = -(-depth // 4)
    for job in range(lo, hi):
        panel, first = panels + job * (words + EXTRA_ROWS) * PANEL, job % across * PANEL
        start, zero_start = offsets_at(loops, loop_count, job // across)
        source, width = w + start + first * layout.column_stride, min(PANEL, columns - first)
        if layout.column_stride == 1 and layout.taps == 1:
            _interleave_rows(source, layout, width, panel)
        else:
            _spread_columns(source, layout, width, panel, Bytes(thread_scratch(scratch, thread)))
        extra = panel + words * PANEL
        for column in range(PANEL):
            at = zero_start + (first + min(column, width - 1)) * zero_stride
            unsigned = (zeros[at] if zeros else 0) ^ layout.flip ^ 128
            extra[PANEL + column] = 128 - unsigned
        for half in range(0, PANEL, LANES):
            total = load_integers(extra + PANEL + half) * depth
            for word in range(words):
                codes = load_bytes(panel + word * PANEL + half)
                total = add_byte_products(total, ByteVector(1), codes)
            store_integers(extra + half, Int32Vector(0) - total)


@inline
def _interleave_rows(w: Bytes, layout: _Layout, width: int, panel: Int32s) -> None:
    for step in range(0, layout.channels, 4):
        for half in range(0, PANEL, LANES):
            words = Int32Vector(0)
            for k in range(4):
                if step + k < layout.channels:
                    row = w + (step + k) * layout.channel_stride
                    words |= (load_integers(row + half, width - half) ^ layout.flip) << 8 * k
            store_integers(panel + step // 4 * PANEL + half, words)


@inline
def _spread_columns(w: Bytes, layout: _Layout, width: int, panel: Int32s, gathered: Bytes) -> None:
    """A column that is not already whole words is gathered first."""
    column_stride, channel_stride, tap_stride, channels, taps, flip = layout
    depth, flips = channels * taps, flip * 0x01010101
    words = -(-depth // 4)
    for at in range(0, words * PANEL if width < PANEL else 0, LANES):
        store_integers(panel + at, Int32Vector(0))
    for column in range(width):
        source = w + column * column_stride
        if taps > 1 or channel_stride != 1 or depth % 4 or address_of(source) % 4:
            for tap in range(taps):
                for channel in range(channels):
                    code = source[tap * tap_stride + channel * channel_stride]
                    gathered[tap * channels + channel] = code
            for at in range(depth, 4 * words):
                gathered[at] = flip
            source = gathered
        for word in range(words):
            panel[word * PANEL + column] = Int32s(source)[word] ^ flips
