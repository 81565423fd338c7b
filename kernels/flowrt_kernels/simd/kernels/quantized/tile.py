"""The register tile of integer products: rows of unsigned codes times a panel of signed ones.

The codes are multiplied as they are, and their zero points are taken out of the sums:
`sum((a - p) * (w - q)) = sum(a * w) - p * sum(w - q) - q * sum(a)`.

Without an instruction for byte products, the one that multiplies pairs of bytes can overflow.
There, rows are widened to 16 bits beforehand, and weights as they are loaded.
"""

from typing import NamedTuple

from flowrt_kernels.simd.compiler.integers import (
    HAS_BYTE_PRODUCTS,
    SIGNED_BYTES_ONLY,
    ByteVector,
    Int16Vector,
    Int32Vector,
    Int32Vectors,
    add_byte_products,
    add_int16_products,
    add_signed_byte_products,
    integer_total,
    load_bytes,
    load_integers,
    splat_word,
    store_bytes,
)
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Bytes,
    Int32s,
    address_of,
    pinned,
    prefetch,
    prefetch_near,
    stack,
)
from flowrt_kernels.simd.kernels.products.gemm import odd_lines
from flowrt_kernels.simd.kernels.products.panel import PANEL, TILE_ROWS
from flowrt_kernels.simd.kernels.quantized.packing import PackedCodes
from flowrt_kernels.simd.kernels.quantized.requantize import Output, prefetch_output, store_tile

VECTOR_BYTES = 4 * LANES
_SUMS = 2 * TILE_ROWS

ROW_ZERO, ROW_SCALE, ROW_OUTLIER, ROW_OUTLIER_AT = range(4)
"""The words after the codes of a row that has its own scale. Its outlier is a centered code too
large for a byte, and the byte at that place is the zero point.
"""

# Where bytes can be multiplied only if both are signed, prepared codes are lower by this much.
# Their zero point is too, so the results are the same.
_OFFSET = 128 if SIGNED_BYTES_ONLY else 0
_TAKES_PLAIN_CODES = HAS_BYTE_PRODUCTS and not SIGNED_BYTES_ONLY

# The processor's own prefetcher lets a panel arrive late from the second-level cache.
_LEAD = 8 * PANEL


class CodeRows(NamedTuple):
    """Rows of unsigned codes with one `zero` point, which begin `pitch` bytes apart.

    If `has_totals`, the word after a row's `words` is the sum of its codes.
    """

    start: Bytes
    pitch: int
    words: int
    zero: int
    has_totals: bool


def needs_preparing(weights: PackedCodes) -> bool:
    """Otherwise, unsigned rows that lie anywhere can be multiplied in place."""
    return weights.has_zero_points or weights.depth % 4 > 0 or not _TAKES_PLAIN_CODES


def prepared_pitch(depth: int) -> int:
    """Room for a row that `prepare_rows` takes. A whole vector may be written at its last code."""
    return 4 * odd_lines((1 if HAS_BYTE_PRODUCTS else 2) * _plane_words(-(-depth // 4)))


@inline
def _plane_words(words: int) -> int:
    return (-(-words // LANES) + 1) * LANES


@inline
def prepare_rows(rows: CodeRows, count: int, depth: int) -> None:
    """Give copied rows their totals, and the form that this processor multiplies.

    Without byte products they are widened: even codes stay, and odd ones follow.
    """
    if _TAKES_PLAIN_CODES and not rows.has_totals:
        return
    for index in range(count):
        row, total = rows.start + index * rows.pitch, Int32Vector(0)
        store_bytes(row + depth, ByteVector(0))
        for at in range(0, depth, VECTOR_BYTES):
            codes = load_bytes(row + at)
            total = add_byte_products(total, codes, ByteVector(1))
            if SIGNED_BYTES_ONLY:
                store_bytes(row + at, codes ^ _OFFSET)
            if not HAS_BYTE_PRODUCTS:
                odd = row + 4 * _plane_words(rows.words) + at
                store_bytes(row + at, ByteVector(Int16Vector(codes) & 255))
                store_bytes(odd, ByteVector((Int16Vector(codes) >> 8) & 255))
        if rows.has_totals:
            Int32s(row)[rows.words] = integer_total(total) - _OFFSET * depth


@inline
def multiply_panel(
    rows: CodeRows,
    count: int,
    panel: Int32s,
    ahead: Int32s,
    bias: Int32s,
    output: Output,
    corner: tuple[int, int],
    width: int,
    has_scales: bool = False,
) -> None:
    """Store `count` rows times a panel, plus any `bias`, from a `corner` of the output on.

    Meanwhile the panel at `ahead` is brought into the second-level cache. Rows that have their
    own scales and zero points need a float output, and a panel without zero points.
    """
    start, pitch, words, zero, has_totals = rows
    zero -= _OFFSET
    sums, extra = Int32Vectors(stack(_SUMS)), panel + words * PANEL
    left, right = load_integers(extra) * zero, load_integers(extra + LANES) * zero
    if bias:
        left += load_integers(bias + corner[1], width)
        right += load_integers(bias + corner[1] + LANES, width - LANES)
    # Tiles have an even height, and are as alike as they can be.
    pairs, tiles, row = -(-count // 2), -(-count // TILE_ROWS), 0
    short, tall_tiles, pace = pairs // tiles, pairs % tiles, min(-(-PANEL // tiles), LINE)
    for tile in range(tiles):
        height = min(2 * (short + (tile < tall_tiles)), count - row)
        first = start + row * pitch
        prefetch_output(output, corner[0] + row, corner[1], height)
        operands = _Operands(first, first + (height - 1) * pitch, pitch, words, panel, ahead, pace)
        if width > LANES:
            _sum_any_tile(height, True, operands, left, right, sums)
        else:
            _sum_any_tile(height, False, operands, left, right, sums)
        if has_totals:
            for i in range(height):
                total = Int32s(first + i * pitch)[words]
                sums[2 * i] += load_integers(extra + PANEL) * total
                sums[2 * i + 1] += load_integers(extra + PANEL + LANES) * total
        if has_scales:
            _add_own_terms(sums, Int32s(first) + words, pitch // 4, panel, extra, height)
        scales = address_of(Int32s(first) + words + ROW_SCALE) if has_scales else 0
        store_tile(sums, output, corner[0] + row, corner[1], height, width, scales, pitch // 4)
        row, ahead = row + height, ahead + words * pace


@inline
def _add_own_terms(
    sums: Int32Vectors, terms: Int32s, stride: int, panel: Int32s, extra: Int32s, height: int
) -> None:
    """Take out each row's own zero point, and add the products of its outlier."""
    for row in range(height):
        own = terms + row * stride
        zero, outlier, at = own[ROW_ZERO], own[ROW_OUTLIER], own[ROW_OUTLIER_AT]
        for half in range(2):
            words = load_integers(panel + (at >> 2) * PANEL + half * LANES)
            weights = words << 24 - 8 * (at & 3) >> 24
            sums[2 * row + half] += load_integers(extra + half * LANES) * zero + weights * outlier


class _Operands(NamedTuple):
    first: Bytes
    last: Bytes  # A tile of an odd height reads its last row twice.
    pitch: int
    words: int
    panel: Int32s
    ahead: Int32s
    pace: int


@inline
def _sum_any_tile(
    height: int, wide: bool, a: _Operands, left: Int32Vector, right: Int32Vector, sums: Int32Vectors
) -> None:
    """Each height has its own code, in which the sums are registers."""
    if TILE_ROWS > 6 and height > 10:
        _sum_tile(12, wide, a, left, right, sums)
    elif TILE_ROWS > 6 and height > 8:
        _sum_tile(10, wide, a, left, right, sums)
    elif TILE_ROWS > 6 and height > 6:
        _sum_tile(8, wide, a, left, right, sums)
    elif height > 4:
        _sum_tile(6, wide, a, left, right, sums)
    elif height > 2:
        _sum_tile(4, wide, a, left, right, sums)
    else:
        _sum_tile(2, wide, a, left, right, sums)


@inline
def _sum_tile(
    height: int,
    wide: bool,
    operands: _Operands,
    left: Int32Vector,
    right: Int32Vector,
    result: Int32Vectors,
) -> None:
    top, last, pitch, words, panel, ahead, pace = operands
    middle, bottom = top + 4 * pitch, top + 8 * pitch
    sums = Int32Vectors(stack(_SUMS))
    for row in range(height):
        sums[2 * row], sums[2 * row + 1] = left, right
    for _ in range(words):
        prefetch(ahead)
        for line in range(0, PANEL if wide else LANES, LINE):
            prefetch_near(panel + _LEAD + line)
        _add_step(height, wide, False, (top, middle, bottom, last), pitch, panel, sums)
        if not HAS_BYTE_PRODUCTS:
            odd = 4 * _plane_words(words)
            starts = pinned(top + odd), middle + odd, bottom + odd, last + odd
            _add_step(height, wide, True, starts, pitch, pinned(panel), sums)
        top, last = pinned(top + 4), pinned(last + 4)
        middle = pinned(middle + 4) if height > 4 else middle
        bottom = pinned(bottom + 4) if height > 8 else bottom
        panel, ahead = panel + PANEL, ahead + pace
    for i in range(2 * height):
        result[i] = sums[i]


@inline
def _add_step(
    height: int,
    wide: bool,
    odd: bool,
    starts: tuple[Bytes, Bytes, Bytes, Bytes],
    pitch: int,
    panel: Int32s,
    sums: Int32Vectors,
) -> None:
    """Four rows share a register for their addresses, since there are too few for one each."""
    top, middle, bottom, last = starts
    left, right = _weights(panel, odd), _weights(panel + LANES, odd)
    for row in range(height):
        source = (top if row < 4 else middle if row < 8 else bottom) + row % 4 * pitch
        codes = splat_word(last if row == height - 1 else source)
        sums[2 * row] = _add_products(sums[2 * row], codes, left)
        if wide:
            sums[2 * row + 1] = _add_products(sums[2 * row + 1], codes, right)


@inline
def _weights(words: Int32s, odd: bool) -> ByteVector:
    if HAS_BYTE_PRODUCTS:
        return load_bytes(words)
    halves = Int16Vector(load_bytes(words))
    return ByteVector((halves if odd else halves << 8) >> 8)


@inline
def _add_products(sums: Int32Vector, codes: ByteVector, weights: ByteVector) -> Int32Vector:
    if SIGNED_BYTES_ONLY:
        return add_signed_byte_products(sums, codes, weights)
    if HAS_BYTE_PRODUCTS:
        return add_byte_products(sums, codes, weights)
    return add_int16_products(sums, Int16Vector(codes), Int16Vector(weights))
