"""Lays out 8-bit weights for `tile`, as panels of words that hold four steps of one column."""

from dataclasses import dataclass

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Bytes, Int8s, Int32s
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.requantize import sign_flip
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch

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
    columns, depth, flip = filters // groups, channels * taps, 128 - sign_flip(w.dtype)
    words, jobs = -(-depth // 4), groups * -(-columns // PANEL)
    zeros = np.broadcast_to(zero.astype(INT32).ravel() - flip, filters)
    panels = memory.aligned(jobs * (words + EXTRA_ROWS) * PANEL, INT32)
    tape = Tape()
    source = tape.constant(w)
    tape.call(
        _pack,
        jobs,
        (source, source.strides, channels, taps, flip, tape.constant(zeros), columns),
        (tape.constant(panels), tape.scratch(words)),
        work=w.size,
    )
    tape.finish([]).run([])
    return PackedCodes(panels, groups, depth, columns, bool(zeros.any()))


@kernel
def _pack(
    lo: int,
    hi: int,
    thread: int,
    w: Bytes,
    strides: tuple[int, int, int],
    channels: int,
    taps: int,
    flip: int,
    zeros: Int32s,
    columns: int,
    panels: Int32s,
    scratch: Scratch,
) -> None:
    """A job is a panel. Each column is gathered first, and then spread over the panel's rows."""
    gathered, depth = Int8s(thread_scratch(scratch, thread)), channels * taps
    words, across = -(-depth // 4), -(-columns // PANEL)
    for job in range(lo, hi):
        panel, first = panels + job * (words + EXTRA_ROWS) * PANEL, job % across * PANEL
        for column in range(PANEL):
            if first + column >= columns:
                for word in range(words + EXTRA_ROWS):
                    panel[word * PANEL + column] = 0
                continue
            index = job // across * columns + first + column
            Int32s(gathered)[words - 1] = 0
            for tap in range(taps):
                source, target = w + index * strides[0] + tap * strides[2], tap * channels
                for channel in range(channels):
                    gathered[target + channel] = source[channel * strides[1]] ^ flip
            total = np.int32(0)
            for at in range(depth):
                total = np.int32(total + gathered[at])
            for word in range(words):
                panel[word * PANEL + column] = Int32s(gathered)[word]
            panel[words * PANEL + column] = depth * zeros[index] - int(total)
            panel[(words + 1) * PANEL + column] = -zeros[index]
