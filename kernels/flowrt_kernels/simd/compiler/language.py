"""What a kernel is written in: pointers, float32 vectors, and the operations on them.

These are declarations, for readers and for mypy. They mean something only inside a compiled
function, and the modules in `llvm` give each its instructions. `integers` has the integer vectors.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from flowrt_kernels.simd.compiler import host

LANES = host.LANES
"""How many float32 values a `Vector` holds: 4, 8 or 16."""

REGISTERS = 32 if LANES == 16 or (host.IS_ARM and LANES == 4) else 16
"""How many vectors fit in the processor's registers."""

LINE = 16
"""How many float32 values a cache line holds."""

_Item = TypeVar("_Item")


class Mask:
    """A truth value for each lane."""

    def __and__(self, other: Mask) -> Mask: ...
    def __or__(self, other: Mask) -> Mask: ...
    def __invert__(self) -> Mask: ...


class Vector:
    """`LANES` float32 values. A scalar operand is repeated, and `a * b + c` may round only once."""

    def __add__(self, other: Vector | float) -> Vector: ...
    def __sub__(self, other: Vector | float) -> Vector: ...
    def __mul__(self, other: Vector | float) -> Vector: ...
    def __truediv__(self, other: Vector | float) -> Vector: ...
    def __radd__(self, other: float) -> Vector: ...
    def __rsub__(self, other: float) -> Vector: ...
    def __rmul__(self, other: float) -> Vector: ...
    def __rtruediv__(self, other: float) -> Vector: ...
    def __neg__(self) -> Vector: ...
    def __abs__(self) -> Vector: ...
    def __lt__(self, other: Vector | float) -> Mask: ...
    def __le__(self, other: Vector | float) -> Mask: ...
    def __gt__(self, other: Vector | float) -> Mask: ...
    def __ge__(self, other: Vector | float) -> Mask: ...


class Pointer(Generic[_Item]):
    """An address, as in C: indices and offsets count items, and nothing checks them.

    `Floats(x)` converts another pointer or an integer address. `Floats(0)` is null, which is
    false, and is what a kernel receives where its launcher passes None.
    """

    item: ClassVar[str]

    def __init__(self, address: Pointer[Any] | int) -> None: ...
    def __getitem__(self, index: int) -> _Item: ...
    def __setitem__(self, index: int, value: _Item) -> None: ...
    def __add__(self, offset: int) -> Self: ...
    def __sub__(self, offset: int) -> Self: ...
    def __bool__(self) -> bool: ...


class Floats(Pointer[float]):
    item = "float32"


class Float16s(Pointer[float]):
    """Items are widened to float32 as they are read, and rounded as they are written."""

    item = "float16"


class BFloat16s(Pointer[float]):
    """As `Float16s`."""

    item = "bfloat16"


AnyFloats: TypeAlias = Floats | Float16s | BFloat16s
"""A helper with a parameter of this type is compiled for each type that it is given."""


class Doubles(Pointer[float]):
    item = "float64"


class Ints(Pointer[int]):
    item = "int64"


class Int32s(Pointer[int]):
    item = "int32"


class Int16s(Pointer[int]):
    item = "int16"


class Int8s(Pointer[int]):
    item = "int8"


class Bytes(Pointer[int]):
    """As a kernel's parameter, it takes a view of any type."""

    item = "uint8"


class Vectors(Pointer[Vector]):
    item = "vector"


_Pointer = TypeVar("_Pointer", bound=Pointer[Any])


# Memory


def load(source: AnyFloats, count: int = LANES, fill: float = 0.0) -> Vector:
    """Read the first `count` lanes, and set the others to `fill`. Any count is allowed."""


def load_strided(source: Floats, stride: int, count: int = LANES) -> Vector:
    """Read `count` values that lie `stride` apart. The other lanes are zero."""


def store(target: AnyFloats, value: Vector, count: int = LANES) -> None:
    """Write the first `count` lanes, rounded to the nearest item. Any count is allowed."""


def transpose_square(source: Floats, source_stride: int, target: Floats, stride: int) -> None:
    """Copy `LANES` rows of `LANES` values, turning rows into columns. Every bit is kept."""


def copy_bytes(source: Pointer[Any], target: Pointer[Any], count: int) -> None:
    """The two ranges must not overlap."""


def prefetch(address: Pointer[Any]) -> None:
    """Start to bring a line into the second-level cache. Any address is harmless."""


def prefetch_near(address: Pointer[Any]) -> None:
    """The same for the first-level cache, for a line that is needed within a hundred cycles."""


def stack(vectors: int) -> Vectors:
    """Uninitialized room, until this function returns. The size is a literal or a global.

    It stays in registers if all its indices are constants once loops are unrolled.
    """


def pinned(pointer: _Pointer) -> _Pointer:
    """The same pointer, in a register, where the optimizer cannot see how it was worked out.

    It keeps a hot loop's addressing and order as they are written.
    """


def address_of(pointer: Pointer[Any]) -> int: ...


def single(x: float) -> float:
    """`x` as a float32. Literals are 64 bits until they meet a vector or a parameter."""


# Lane by lane


def splat(value: float) -> Vector: ...


def fma(a: Vector | float, b: Vector | float, c: Vector | float) -> Vector:
    """`a * b + c`, in one instruction where the processor has it."""


def at_least(x: Vector, bound: Vector | float) -> Vector:
    """The larger, in one instruction. A NaN in `x` comes through; one in `bound` is ignored."""


def at_most(x: Vector, bound: Vector | float) -> Vector:
    """The smaller, in one instruction. A NaN in `x` comes through; one in `bound` is ignored."""


def maximum(a: Vector | float, b: Vector | float) -> Vector:
    """The larger, or NaN if either is."""


def minimum(a: Vector | float, b: Vector | float) -> Vector:
    """The smaller, or NaN if either is."""


def select(mask: Mask, if_true: Vector | float, if_false: Vector | float) -> Vector: ...


def equal(a: Vector, b: Vector | float) -> Mask: ...


def is_nan(x: Vector) -> Mask: ...


def sqrt(x: Vector) -> Vector: ...


def rint(x: Vector) -> Vector:
    """The nearest whole number, with ties to even."""


def floor(x: Vector) -> Vector: ...


def copysign(magnitude: Vector | float, sign: Vector) -> Vector: ...


def power_of_two(n: Vector) -> Vector:
    """`2 ** n` for whole `n` from -126 to 127. It is zero at -127 and infinite at 128."""


def fraction(x: Vector) -> Vector:
    """`x - floor(x)`, for finite `x`."""


def scale_down(x: Vector, exponent: Vector) -> Vector:
    """`x * 2 ** floor(exponent)`, for an exponent up to 0. It is zero if that is below -126."""


def bit_field(bits: Vector, shift: int, count: int) -> Vector:
    """`count < 32` bits of each lane, from bit `shift` up, as a float. It also takes pairs."""


# Across lanes


def total(x: Vector) -> float: ...


def largest(x: Vector) -> float:
    """The largest lane. It may or may not be NaN if one of them is."""


def lane(x: Vector, index: int) -> float: ...


def swap_lanes(x: Vector, bit: int) -> Vector:
    """Lane `i` gets lane `i ^ bit`. The bit is a power of two, and best known when compiling."""


# Pairs. A long chain of dependent steps, such as a polynomial, leaves most of the processor idle.
# On a pair it runs twice over, interleaved, in little more time.


def pair(low: Vector, high: Vector) -> Vector:
    """Two vectors as one, for operators, lane-by-lane functions and helpers made of these."""


def low_half(both: Vector) -> Vector: ...


def high_half(both: Vector) -> Vector: ...


# Between threads. All are sequentially consistent.


def atomic_load(slot: Ints) -> int: ...


def atomic_add(slot: Ints, amount: int) -> int:
    """Returns what the slot held before."""


def compare_and_swap(slot: Ints, expected: int, new: int) -> bool: ...


def pause() -> None:
    """Tell the processor that this is a waiting loop."""


def call_address(function: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> int:
    """Call a C function of up to four integer or pointer parameters."""
