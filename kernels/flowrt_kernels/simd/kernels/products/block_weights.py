"""Weights of 2, 4 or 8 bits with a scale for each block of the depth, packed as panels.

A token reads every weight once, so they are kept in as few bytes as hold them exactly.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    as_floats,
    load_integers,
    look_up,
    store_integers,
    to_floats,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    BFloat16s,
    Bytes,
    Float16s,
    Floats,
    Int32s,
    Vector,
    bit_field,
    load,
    prefetch,
    splat,
)
from flowrt_kernels.simd.kernels.products.panel import PANEL, pack_panel
from flowrt_kernels.simd.kernels.products.storage import narrowest
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Argument, Tape

# How scales and zero points are stored.
_STORED_TYPES = FLOAT32, FLOAT16, BFLOAT16, np.dtype(np.uint8)
_FLOAT32, _FLOAT16, _BFLOAT16, _UINT8 = range(4)

_TABLE_FLOATS = 64  # `look_up` reads 256 bytes.

# Prefetches run this far ahead, in words of codes and in scales: enough to cover a miss to memory.
_WORDS_AHEAD, _SCALES_AHEAD = 128 * LINE, 32 * LINE


@dataclass(frozen=True, slots=True)
class PackedBlocks:
    """Each array is a run of panels, and each panel a run of rows of `PANEL` columns."""

    codes: Array
    """A word holds `32 // bits` codes of one column, where `code_shift` says."""
    scales: Array
    zeros: Array | None
    """None if every zero point is the middle code."""
    levels: Array | None
    """What each 4-bit code stands for, where that is not the code less its zero point."""
    depth: int
    columns: int
    bits: int
    block_size: int

    @property
    def arrays(self) -> list[Array]:
        return [a for a in (self.codes, self.scales, self.zeros, self.levels) if a is not None]

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for weights that differ only in their values."""
        return self.depth, self.columns, self.bits, self.block_size, *(a.dtype for a in self.arrays)

    @property
    def are_integers(self) -> bool:
        """Whether the weights are whole numbers before they are scaled."""
        return self.levels is None and (self.zeros is None or self.zeros.dtype == np.uint8)

    def argument(self, tape: Tape) -> Argument:
        """For a `Blocks` parameter."""
        factors = [
            (None, 0) if a is None else (tape.constant(a), _STORED_TYPES.index(a.dtype))
            for a in (self.scales, self.zeros)
        ]
        sizes = self.depth, -(-self.depth // self.block_size), self.block_size, self.bits
        levels = None if self.levels is None else tape.constant(self.levels)
        return tape.constant(self.codes), *factors, levels, sizes


def pack_blocks(
    pieces: Iterable[Array],
    scales: Array,
    zeros: Array | None,
    depth: int,
    bits: int,
    block_size: int,
    levels: Sequence[float] = (),
) -> PackedBlocks:
    """`pieces` of the codes are [columns, blocks, bytes], and the others [columns, blocks].

    Each piece but the last has whole panels of columns. Zero points are uint8 or floats. Codes of
    4 bits may have 16 `levels` in their place.
    """
    columns, words = len(scales), scales.shape[1] * block_size * bits // 32
    panels = rest = memory.aligned(memory.round_up(columns, PANEL) * words, np.dtype(np.int32))
    for piece in pieces:
        source = np.ascontiguousarray(piece).reshape(-1).view(FLOAT32).reshape(-1, words)
        target, rest = np.split(rest, [memory.round_up(len(source), PANEL) * words])
        tape, jobs = Tape(), len(target) // (PANEL * words)
        tape.call(
            _pack, jobs, tape.constant(source), source.shape, bits, tape.constant(target), work=0
        )
        tape.finish([]).run([])
    if zeros is not None and zeros.dtype == np.uint8 and (zeros == 2 ** (bits - 1)).all():
        zeros = None
    zeros = None if zeros is None else _as_panels(zeros)
    table = np.resize(np.array(levels, FLOAT32), _TABLE_FLOATS) if levels else None
    return PackedBlocks(panels, _as_panels(scales), zeros, table, depth, columns, bits, block_size)


def _as_panels(values: Array) -> Array:
    values = narrowest(values, least=1)
    if missing := -len(values) % PANEL:
        values = np.pad(values, ((0, missing), (0, 0)))
    by_panel = values.reshape(-1, PANEL, values.shape[1]).transpose(0, 2, 1)
    panels = memory.aligned(values.size, values.dtype)
    panels.reshape(by_panel.shape)[...] = by_panel
    return panels


@inline
def code_shift(k: int, bits: int) -> int:
    """Where the `k`th code of a word lies. One shift and mask gives four in a row, as bytes."""
    return k % 4 * 8 + k // 4 * bits


@kernel
def _pack(
    lo: int, hi: int, thread: int, source: Floats, columns: int, words: int, bits: int, out: Int32s
) -> None:
    for column in range(lo * PANEL, hi * PANEL, PANEL):
        panel, width = out + column * words, min(PANEL, columns - column)
        pack_panel(source + column * words, 1, words, words, width, Floats(panel))
        for at in range(0, words * PANEL if bits < 8 else 0, LANES):
            given, moved = load_integers(panel + at), Int32Vector(0)
            for k in range(32 // bits):
                moved |= (given >> k * bits & (1 << bits) - 1) << code_shift(k, bits)
            store_integers(panel + at, moved)


class Factors(NamedTuple):
    """Scales or zero points, in one of the stored types."""

    start: Bytes
    stored_as: int


class Blocks(NamedTuple):
    """The parameter type for packed weights."""

    codes: Int32s
    scales: Factors
    zeros: Factors
    levels: Bytes
    depth: int
    blocks: int
    block_size: int
    bits: int


@inline
def codes_at(weights: Blocks, column: int, k: int) -> Int32s:
    """The row of words that holds step `k` of the depth, in the panel that starts at `column`."""
    words = weights.blocks * weights.block_size * weights.bits // 32
    return weights.codes + column * words + k * weights.bits // 32 * PANEL


@inline
def prefetch_codes(words: Int32s, rows: int) -> None:
    """Call it for each `rows` rows of words that are read."""
    for at in range(0, rows * PANEL, LINE):
        prefetch(words + _WORDS_AHEAD + at)


@inline
def scales_at(weights: Blocks, column: int, block: int) -> tuple[Vector, Vector]:
    return _load_row(weights.scales, column * weights.blocks + block * PANEL)


@inline
def zeros_at(weights: Blocks, column: int, block: int) -> tuple[Vector, Vector]:
    if weights.zeros.start:
        return _load_row(weights.zeros, column * weights.blocks + block * PANEL)
    middle = splat(1 << weights.bits - 1)
    return middle, middle


@inline
def _load_row(factors: Factors, at: int) -> tuple[Vector, Vector]:
    start, stored_as = factors
    if stored_as == _FLOAT32:
        for line in range(0, PANEL, LINE):
            prefetch(Floats(start) + at + _SCALES_AHEAD + line)
        return load(Floats(start) + at), load(Floats(start) + at + LANES)
    if stored_as == _UINT8:
        prefetch(start + at + _SCALES_AHEAD)
        return to_floats(load_integers(start + at)), to_floats(load_integers(start + at + LANES))
    prefetch(Float16s(start) + at + _SCALES_AHEAD)
    if stored_as == _FLOAT16:
        return load(Float16s(start) + at), load(Float16s(start) + at + LANES)
    return load(BFloat16s(start) + at), load(BFloat16s(start) + at + LANES)


@inline
def code_values(words: Int32s, k: int, bits: int) -> Vector:
    """The `k`th code of each of `LANES` words."""
    return bit_field(load(Floats(words)), code_shift(k, bits), bits)


@inline
def level_values(words: Int32s, k: int, levels: Bytes) -> Vector:
    """The level of the `k`th code of each word, whose four bytes are looked up side by side."""
    codes = load_integers(words) >> code_shift(k, 4) & 15
    return as_floats(look_up(levels, ByteVector(codes * 0x04040404 | 0x03020100)))
