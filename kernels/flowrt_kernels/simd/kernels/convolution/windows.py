"""How convolutions and pools find their input: through a table of addresses, with no patches.

Images are channels-last, so a tap of a window is one run of memory. For a block of output pixels,
`locate` lists where each tap's run begins. A tap in the padding gets a spare row of zeros, so
the loops that follow know nothing of borders, strides or dilations.
"""

from typing import NamedTuple

from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Floats, Ints, address_of
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.products.gemm import padded_rows
from flowrt_kernels.simd.kernels.products.panel import TILE_ROWS
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

CHANNELS_LAST = {3: (0, 2, 1), 4: (0, 2, 3, 1)}
"""The order of the axes in memory, by rank."""

# 16 KiB of addresses leave half of the first-level cache to the data.
_TABLE_ENTRIES = 2048


class Axis(NamedTuple):
    """Some `windows` along `size` cells, which lie `step` floats apart."""

    size: int
    step: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int


class SlidingWindows(NamedTuple):
    """Windows over a batch of images. Output pixels are numbered through the whole batch."""

    x: Floats
    padding: Floats
    image_step: int
    rows: Axis
    columns: Axis


_ONE_ROW = Axis(1, 0, 1, 1, 1, 1, 0)


def require_images(x: View) -> None:
    if x.ndim not in CHANNELS_LAST:
        raise ValueError(f"expected a batch, channels and one or two more axes, got {x}")


def channels_last(tape: Tape, x: View) -> View:
    """`x` with each pixel's channels side by side. There may be gaps between pixels."""
    require_images(x)
    if x.strides[1] == 1 or x.shape[1] == 1:
        return x
    return contiguous(tape, x, CHANNELS_LAST[x.ndim])


def per_channel(tape: Tape, name: str, values: View | None, channels: int) -> View | None:
    if values is not None and values.shape != (channels,):
        raise ValueError(f"{name} must have shape [{channels}], got {list(values.shape)}")
    return values and contiguous(tape, values)


def empty_images(tape: Tape, shape: Shape, padded: bool = False) -> View:
    """If `padded`, there may be gaps between pixels. The last stride then serves for them all."""
    if not padded:
        return tape.empty(shape, order=CHANNELS_LAST[len(shape)])
    rank = len(shape)
    pixels = padded_rows(tape, (shape[0], *shape[2:], shape[1]))
    return pixels.transpose((0, rank - 1, *range(1, rank - 1)))


def place_windows(x: View, window: Window) -> WindowGrid:
    grid = window.place(x.shape[2:])
    if 0 in grid.output and 0 not in x.shape[2:]:
        raise window.too_large_for(x.shape[2:])
    return grid


def axes_of(x: View, window: Window, grid: WindowGrid) -> tuple[Axis, Axis]:
    """The rows and the columns. A sequence is an image of one row."""
    spacing = window.kernel, window.strides, window.dilations, grid.before
    axes = [*map(Axis, x.shape[2:], x.strides[2:], grid.output, *spacing)]
    return axes[0] if len(axes) == 2 else _ONE_ROW, axes[-1]


def block_pixels(taps: int, wanted: int) -> int:
    """How many pixels to locate at once: whole tiles, and no more than the table holds."""
    return max(min(wanted, _TABLE_ENTRIES // taps) // TILE_ROWS, 1) * TILE_ROWS


def table_scratch(tape: Tape, taps: int, pitch: int) -> tuple[View, int]:
    """Room for `locate` on each thread."""
    return tape.scratch(2 * taps * pitch)


@noinline
def locate(sweep: SlidingWindows, first: int, count: int, table: Ints, pitch: int) -> None:
    """Set `table[tap * pitch + i]` for pixel `first + i`. Those from `count` on get padding."""
    x, padding, image_step, rows, columns = sweep
    outside = address_of(padding)
    line, column = first // columns.windows, first % columns.windows
    image, row = line // rows.windows, line % rows.windows
    done = 0
    while done < count:
        length = min(count - done, columns.windows - column)
        entries = table + done
        for i in range(rows.taps):
            y = row * rows.stride + i * rows.dilation - rows.before
            start = x + image * image_step + y * rows.step
            width = columns.size if 0 <= y < rows.size else 0
            for j in range(columns.taps):
                cell = column * columns.stride + j * columns.dilation - columns.before
                _locate_along(start, cell, width, columns, outside, entries, length)
                entries += pitch
        done, column, row = done + length, 0, row + 1
        if row == rows.windows:
            image, row = image + 1, 0
    for spare in range(count, pitch):
        for tap in range(rows.taps * columns.taps):
            table[tap * pitch + spare] = outside


@inline
def _locate_along(
    start: Floats, cell: int, width: int, columns: Axis, outside: int, entries: Ints, length: int
) -> None:
    address, gap = address_of(start + cell * columns.step), 4 * columns.stride * columns.step
    for i in range(length):
        entries[i] = address if (cell >= 0) & (cell < width) else outside
        cell, address = cell + columns.stride, address + gap


@inline
def all_are(address: int, entries: Ints, count: int) -> bool:
    """Whether these entries of a table all hold the address, as that of the padding."""
    if entries[0] != address:
        return False
    differences = 0
    for i in range(count):
        differences |= entries[i] ^ address
    return differences == 0
