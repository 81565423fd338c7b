"""The microkernel of every matrix product: some rows of A times one panel of B.

A panel is `PANEL` columns of B, stored row after row and padded with zeros, so the inner loop
reads it straight through. A needs no packing: its values are broadcast from where they lie.
Where `paired` is true, each item of A and B is two bfloat16 values: see `bfloat16`.
"""

from typing import NamedTuple

from flowrt_kernels.simd.compiler.integers import ByteVector, add_bfloat16_products
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    REGISTERS,
    AnyFloats,
    Floats,
    Vector,
    Vectors,
    address_of,
    fma,
    load,
    pinned,
    prefetch,
    prefetch_near,
    single,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import copy_floats
from flowrt_kernels.simd.kernels.pointwise.activation import (
    Activation,
    activate_early,
    activate_late,
)

# A tile of 6 rows by 2 vectors keeps 12 sums, 2 vectors of B and 1 value of A in 15 of AVX2's 16
# registers. AVX-512 and Arm have 32, and a tile twice as tall reads half as much of B.
SHORT_TILE = 6
TILE_ROWS = 2 * SHORT_TILE if REGISTERS == 32 else SHORT_TILE
PANEL = 2 * LANES
_SUMS = 2 * TILE_ROWS
_UNROLL = 4
_PREFETCH_EVERY = 32 // PANEL or 1
# The processor's own prefetcher lets a panel arrive late from the L2 cache, which costs 7%.
_LEAD = 8 * PANEL

# A lone row is bound by memory, which a core reads a third faster in four streams than in one.
STREAMS = 4

LONGEST_SUM = 2048
"""A float32 total drifts once it dwarfs its terms, so longer sums are taken in parts this long."""


class Epilogue(NamedTuple):
    """Makes `activation(sum + bias + residual)` of each sum. Either pointer may be null.

    Both point at the panel's first column, and `residual` at its first row. It may be C itself.
    """

    bias: Floats
    residual: Floats
    residual_stride: int
    activation: Activation


@inline
def plain() -> Epilogue:
    """The epilogue that leaves sums as they are."""
    return Epilogue(Floats(0), Floats(0), 0, Activation(0, single(0), single(0)))


@inline
def adding_to(c: Floats, stride: int, adds: bool) -> Epilogue:
    """The epilogue that adds sums to what C holds, if `adds`."""
    return Epilogue(Floats(0), c if adds else Floats(0), stride, plain().activation)


@inline
def shifted(epilogue: Epilogue, row: int, column: int) -> Epilogue:
    """A whole matrix's epilogue, for the part that starts at this row and column."""
    bias, residual, stride, activation = epilogue
    return Epilogue(
        bias + column if bias else bias,
        residual + row * stride + column if residual else residual,
        stride,
        activation,
    )


@noinline
def pack_panel(
    b: Floats, row_stride: int, column_stride: int, depth: int, width: int, panel: Floats
) -> None:
    """Fill `depth * PANEL` floats from `width <= PANEL` columns of B."""
    if width < PANEL:
        for at in range(0, depth * PANEL, LANES):
            store(panel + at, splat(0.0))
    copy_floats(b, panel, (depth, row_stride, PANEL), (width, column_stride, 1))


@inline
def has_cache_conflicts(stride: int) -> bool:
    """Whether a tile's rows all map to one set of the L1 cache, which has only 8 ways."""
    return TILE_ROWS > SHORT_TILE and stride % 1024 == 0


class _Product(NamedTuple):
    """What the tiles of one call share."""

    a: Floats
    a_stride: int
    panel: AnyFloats
    c: Floats
    c_stride: int
    depth: int
    width: int
    epilogue: Epilogue
    cold: bool
    near: bool


@inline
def multiply_panel(
    a: Floats,
    a_stride: int,
    panel: AnyFloats,
    c: Floats,
    c_stride: int,
    rows: int,
    depth: int,
    width: int,
    epilogue: Epilogue,
    gap: int = 0,
    cold: bool = False,
    near: bool = False,
    paired: bool = False,
) -> None:
    """`C[rows, width] = epilogue(A[rows, depth] @ panel)`, where `width <= PANEL`.

    Meanwhile it prefetches the next panel, which starts `gap` items after the end of this one.
    It prefetches A too if that is `cold`, not yet in this core's cache, and C unless it is `near`.
    """
    product = _Product(a, a_stride, panel, c, c_stride, depth, width, epilogue, cold, near)
    if paired:
        _multiply_paired(product, rows, panel + depth * PANEL + gap)
    else:
        _multiply_plain(product, rows, panel + depth * PANEL + gap)


@noinline
def _multiply_paired(product: _Product, rows: int, ahead: AnyFloats) -> None:
    _multiply_tiles(product, rows, ahead, True)


@noinline
def _multiply_plain(product: _Product, rows: int, ahead: AnyFloats) -> None:
    _multiply_tiles(product, rows, ahead, False)


@inline
def _multiply_tiles(product: _Product, rows: int, ahead: AnyFloats, paired: bool) -> None:
    if rows <= 0:
        return
    _, a_stride, _, c, c_stride, depth, width, epilogue, _, _ = product
    tiles = -(-rows // (SHORT_TILE if has_cache_conflicts(a_stride) else TILE_ROWS))
    pace = -(-PANEL // tiles)  # How far the prefetch moves in each step of the depth.
    # Even heights: 13 rows go faster as 5 + 4 + 4 than as 6 + 6 + 1.
    short, tall_tiles = rows // tiles, rows % tiles
    # Half a panel takes half the products, in tiles of full height.
    row, is_half = 0, width <= LANES and not has_cache_conflicts(a_stride)
    for tile in range(tiles):
        height = min(TILE_ROWS, rows - row) if is_half else short + (tile < tall_tiles)
        if is_half and height == TILE_ROWS:
            _multiply_tile(TILE_ROWS, (row, ahead, pace, paired), product, True)
        elif TILE_ROWS > 6 and height > 6:
            _multiply_one_of_six(6, height, (row, ahead, pace, paired), product)
        else:
            _multiply_one_of_six(0, height, (row, ahead, pace, paired), product)
        activate_late(c + row * c_stride, c_stride, height, width, epilogue.activation)
        row += height
        ahead += depth * pace


_Tile = tuple[int, AnyFloats, int, bool]
"""Its first row, where it prefetches and at what pace, and whether its items are paired."""


@inline
def _multiply_tile(height: int, tile: _Tile, product: _Product, is_half: bool = False) -> None:
    a, a_stride, b, c, c_stride, depth, width, epilogue, cold, near = product
    row, ahead, pace, paired = tile
    a, c, epilogue = a + row * a_stride, c + row * c_stride, shifted(epilogue, row, 0)
    sums = stack(_SUMS)
    for i in range(2 * height):
        sums[i] = splat(0.0)
    if not near:
        prefetch_tile(c, c_stride, height, epilogue)
    # Four pointers and one stride reach twelve rows, without running out of registers.
    rows = a, a + 3 * a_stride, a + 6 * a_stride, a + 9 * a_stride
    hurried, end = cold or _UNROLL * pace > LINE, b + depth // _UNROLL * _UNROLL * PANEL
    while address_of(b) != address_of(end):
        prefetch(ahead)
        if hurried:
            for k in range(_PREFETCH_EVERY, _UNROLL, _PREFETCH_EVERY):
                prefetch(ahead + k * pace)
            if cold:  # Four turns use a line of each row, and fetch one for each row below.
                turn = address_of(b) // (address_of(b + _UNROLL * PANEL) - address_of(b)) % 4
                for part in range(-(-height // 4)):
                    prefetch(rows[0] + (height + turn + 4 * part) * a_stride)
        # Written out, because LLVM will not unroll a loop this long.
        rows = _step(height, rows, 0, a_stride, b, sums, paired)
        rows = _step(height, rows, 1, a_stride, b, sums, paired)
        rows = _step(height, rows, 2, a_stride, b, sums, paired)
        rows = _step(height, rows, 3, a_stride, b, sums, paired)
        rows = rows[0] + _UNROLL, rows[1] + _UNROLL, rows[2] + _UNROLL, rows[3] + _UNROLL
        b, ahead = b + _UNROLL * PANEL, ahead + _UNROLL * pace
    for k in range(depth % _UNROLL):
        add_products(height, rows[0] + k, a_stride, b + k * PANEL, sums, paired)
    for i in range(height if is_half else 0):  # The compiler drops the products that are not used.
        sums[2 * i + 1] = splat(0.0)
    finish_tile(sums, c, c_stride, height, width, epilogue)


@inline
def prefetch_tile(c: Floats, stride: int, height: int, epilogue: Epilogue) -> None:
    """Fetch what the end of a tile will touch, while its sums are worked out."""
    for row in range(height):
        for at in range(0, PANEL, LINE):
            prefetch(c + row * stride + at)
    if epilogue.residual and address_of(epilogue.residual) != address_of(c):
        for row in range(height):
            for at in range(0, PANEL, LINE):
                prefetch(epilogue.residual + row * epilogue.residual_stride + at)


_Rows = tuple[Floats, Floats, Floats, Floats]


@inline
def _step(
    height: int, rows: _Rows, k: int, stride: int, b: AnyFloats, sums: Vectors, paired: bool
) -> _Rows:
    """As `add_products`, with the order and the addressing pinned."""
    left, right = next_row(b + k * PANEL)
    return (
        _add_three(height, rows[0], k, stride, left, right, sums, paired),
        _add_three(height - 3, rows[1], k, stride, left, right, sums + 6, paired),
        _add_three(height - 6, rows[2], k, stride, left, right, sums + 12, paired),
        _add_three(height - 9, rows[3], k, stride, left, right, sums + 18, paired),
    )


@inline
def next_row(panel: AnyFloats) -> tuple[Vector, Vector]:
    """One row of a panel that is being read straight through."""
    if LANES == 16:
        prefetch_near(panel + _LEAD)
        prefetch_near(panel + _LEAD + LANES)
    return load(panel), load(panel + LANES)


@inline
def _add_three(
    height: int,
    a: Floats,
    k: int,
    stride: int,
    left: Vector,
    right: Vector,
    sums: Vectors,
    paired: bool,
) -> Floats:
    """Add the products of up to three rows, and return `a` for the next step to pin again."""
    if height <= 0:
        return a
    a = pinned(a)
    _add_column(min(height, 3), a, k, stride, left, right, sums, paired)
    return a


@inline
def multiply_panels(
    a: Floats,
    panels: AnyFloats,
    c: Floats,
    depth: int,
    width: int,
    epilogue: Epilogue,
    paired: bool = False,
) -> None:
    """One row of A times up to `STREAMS` panels side by side, which have `width` columns in all."""
    sums, part = stack(_SUMS), stack(_SUMS)
    last = (width - 1) // PANEL
    for i in range(2 * STREAMS):
        sums[i] = splat(0.0)
    for start in range(0, depth, LONGEST_SUM):
        for i in range(2 * STREAMS):
            part[i] = splat(0.0)
        for k in range(start, min(start + LONGEST_SUM, depth)):
            for i in range(STREAMS):  # Streams past the last panel repeat it.
                b = panels + (min(i, last) * depth + k) * PANEL
                add_products(1, a + k, 0, b, part + 2 * i, paired)
        for i in range(2 * STREAMS):
            sums[i] += part[i]
    for i in range(STREAMS):
        if i <= last:
            at = i * PANEL
            finish_tile(
                sums + 2 * i, c + at, 0, 1, min(PANEL, width - at), shifted(epilogue, 0, at)
            )
    activate_late(c, 0, 1, width, epilogue.activation)


@inline
def add_products(
    height: int, a: Floats, stride: int, b: AnyFloats, sums: Vectors, paired: bool = False
) -> None:
    """Add one column of A times one row of a panel. A row of the tile is two of the sums."""
    left, right = next_row(b)
    _add_column(height, a, 0, stride, left, right, sums, paired)


@inline
def _add_column(
    height: int,
    a: Floats,
    k: int,
    stride: int,
    left: Vector,
    right: Vector,
    sums: Vectors,
    paired: bool,
) -> None:
    for row in range(height):
        value = a[k + row * stride]
        sums[2 * row] = multiply_add(value, left, sums[2 * row], paired)
        sums[2 * row + 1] = multiply_add(value, right, sums[2 * row + 1], paired)


@inline
def multiply_add(a: float, b: Vector, sums: Vector, paired: bool) -> Vector:
    if paired:
        return add_bfloat16_products(sums, ByteVector(splat(a)), ByteVector(b))
    return fma(a, b, sums)


@inline
def finish_tile(
    sums: Vectors, c: Floats, stride: int, height: int, width: int, epilogue: Epilogue
) -> None:
    """Store a tile through all of its epilogue but `activate_late`. It overwrites `sums`."""
    if width == PANEL:
        _finish(sums, c, stride, height, PANEL, epilogue)
        return
    spilled = stack(_SUMS)  # Passing `sums` itself would keep it out of registers.
    for i in range(2 * height):
        spilled[i] = sums[i]
    _finish_narrow(spilled, c, stride, height, width, epilogue)


@noinline
def _finish_narrow(
    sums: Vectors, c: Floats, stride: int, height: int, width: int, epilogue: Epilogue
) -> None:
    _finish(sums, c, stride, height, width, epilogue)


@inline
def _finish(
    sums: Vectors, c: Floats, stride: int, height: int, width: int, epilogue: Epilogue
) -> None:
    if epilogue.bias:
        _add_rows(sums, epilogue.bias, 0, height, width)
    if epilogue.residual:
        _add_rows(sums, epilogue.residual, epilogue.residual_stride, height, width)
    for row in range(height):
        left = activate_early(sums[2 * row], epilogue.activation)
        right = activate_early(sums[2 * row + 1], epilogue.activation)
        store(c + row * stride, left, width)
        store(c + row * stride + LANES, right, width - LANES)


@inline
def _add_rows(sums: Vectors, terms: Floats, stride: int, height: int, width: int) -> None:
    for row in range(height):
        sums[2 * row] += load(terms + row * stride, width)
        sums[2 * row + 1] += load(terms + row * stride + LANES, width - LANES)


@inline
def _multiply_one_of_six(above: int, height: int, tile: _Tile, product: _Product) -> None:
    """Each height has its own code, in which the sums are registers."""
    if height == above + 6:
        _multiply_tile(above + 6, tile, product)
    elif height == above + 5:
        _multiply_tile(above + 5, tile, product)
    elif height == above + 4:
        _multiply_tile(above + 4, tile, product)
    elif height == above + 3:
        _multiply_tile(above + 3, tile, product)
    elif height == above + 2:
        _multiply_tile(above + 2, tile, product)
    else:
        _multiply_tile(above + 1, tile, product)
