"""The integer vectors of the kernel language, and the products that processors have for them.

As in `language`, these are declarations. Every type fills one register. `Int32Vector(x)` and the
like read the bits of any other vector, or repeat an integer in every lane.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from flowrt_kernels.simd.compiler import host
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Int8s,
    Int16s,
    Int32s,
    Mask,
    Pointer,
    Vector,
)

HAS_VNNI = host.has("avx512vnni") or (LANES < 16 and host.has("avxvnni"))
HAS_DOT_PRODUCTS = LANES == 4 and host.has("dotprod")

HAS_BYTE_PRODUCTS = HAS_VNNI or HAS_DOT_PRODUCTS
"""Whether one instruction multiplies bytes. Otherwise `add_byte_products` takes about seven."""

SIGNED_BYTES_ONLY = HAS_DOT_PRODUCTS and not host.has("i8mm")
"""Whether that instruction is `add_signed_byte_products`. `add_byte_products` then takes four."""

HAS_PAIR_PRODUCTS = host.has({4: "ssse3", 8: "avx2", 16: "avx512bw"}[LANES])
"""Whether `byte_pair_products` is one instruction."""

HAS_BFLOAT16_PRODUCTS = host.has("avx512bf16")
"""Whether `add_bfloat16_products` is one instruction. Otherwise float32 products are faster."""


class IntegerVector:
    """Arithmetic wraps round, and an integer operand is repeated."""

    item: ClassVar[str]

    def __init__(self, bits: IntegerVector | Vector | int) -> None: ...
    def __add__(self, other: Self | int) -> Self: ...
    def __sub__(self, other: Self | int) -> Self: ...
    def __mul__(self, other: Self | int) -> Self: ...
    def __and__(self, other: Self | int) -> Self: ...
    def __or__(self, other: Self | int) -> Self: ...
    def __xor__(self, other: Self | int) -> Self: ...
    def __lshift__(self, bits: Self | int) -> Self: ...
    def __rshift__(self, bits: Self | int) -> Self: ...


class Int32Vector(IntegerVector):
    """`LANES` signed values."""

    item = "int32"


class Int16Vector(IntegerVector):
    """`2 * LANES` signed values."""

    item = "int16"


class ByteVector(IntegerVector):
    """`4 * LANES` unsigned values."""

    item = "uint8"


class Int32Vectors(Pointer[Int32Vector]):
    """`Int32Vectors(stack(n))` is room for sums, which stays in registers as `stack` does."""

    item = "Int32Vector"


_Integers = TypeVar("_Integers", bound=IntegerVector)
_AnyIntegers: TypeAlias = Int32s | Int16s | Int8s | Bytes


# Memory. Any count is allowed, and lanes that are not read are zero.


def load_integers(source: _AnyIntegers, count: int = LANES) -> Int32Vector:
    """Read `count` items, and widen them."""


def store_integers(target: _AnyIntegers, value: Int32Vector, count: int = LANES) -> None:
    """Write the low bits of `count` lanes."""


def load_bytes(source: Pointer[Any], count: int = 4 * LANES) -> ByteVector: ...


def store_bytes(target: Pointer[Any], value: ByteVector, count: int = 4 * LANES) -> None: ...


def splat_word(source: Pointer[Any]) -> ByteVector:
    """Read four bytes, and repeat them."""


# Lane by lane


def to_floats(integers: Int32Vector) -> Vector: ...


def to_integers(x: Vector) -> Int32Vector:
    """The nearest whole numbers, with ties to even. Any value results if one does not fit."""


def as_floats(bits: IntegerVector) -> Vector:
    """The same bits."""


def larger(a: _Integers, b: _Integers) -> _Integers: ...


def smaller(a: _Integers, b: _Integers) -> _Integers: ...


def less(a: Int32Vector, b: Int32Vector) -> Mask: ...


def select_integers(mask: Mask, if_true: Int32Vector, if_false: Int32Vector) -> Int32Vector: ...


def look_up(table: Bytes, codes: ByteVector) -> ByteVector:
    """`table[code]` for each of the codes. The table has 256 entries."""


def integer_total(x: Int32Vector) -> int:
    """The sum of the lanes, which wraps at 32 bits."""


def byte_pair_products(unsigned: ByteVector, signed: ByteVector) -> Int16Vector:
    """The sum of two products in each 16 bits. `unsigned` must be below 128."""


# Products. Each adds to a lane of `sums` the products of the items in that lane's 32 bits.


def add_byte_products(sums: Int32Vector, unsigned: ByteVector, signed: ByteVector) -> Int32Vector:
    """Exact on every processor."""


def add_small_byte_products(
    sums: Int32Vector, unsigned: ByteVector, signed: ByteVector
) -> Int32Vector:
    """Faster on many processors, but `unsigned` must be below 128."""


def add_signed_byte_products(sums: Int32Vector, a: ByteVector, b: ByteVector) -> Int32Vector: ...


def add_int16_products(sums: Int32Vector, a: Int16Vector, b: Int16Vector) -> Int32Vector: ...


def add_bfloat16_products(sums: Vector, a: ByteVector, b: ByteVector) -> Vector:
    """`a` and `b` hold the bits of bfloat16 values. Subnormal ones may count as zero."""
