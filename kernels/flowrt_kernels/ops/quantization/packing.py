"""Pack and Unpack: small codes as one stream of bits per row, lowest bit first."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, DType, from_code
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.quantization.quantize import UINT8
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec


def _word_bits(word: DType) -> int:
    if word not in (np.uint8, np.uint32):
        raise ValueError(f"packed words must be uint8 or uint32, got {word}")
    return 8 * word.itemsize


@dataclass(frozen=True)
class _Groups:
    """Each run of `size` codes is stored as one number in base `radix`."""

    radix: int
    size: int

    @staticmethod
    def of(bits: int | None, radix: int | None, group_size: int | None) -> _Groups:
        if bits is not None and radix is None and group_size is None:
            if not 1 <= bits <= 8:
                raise ValueError(f"bits must be from 1 to 8, got {bits}")
            return _Groups(2**bits, 1)
        if bits is not None or radix is None or group_size is None:
            raise ValueError("give either bits, or both radix and group_size")
        if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
            raise ValueError(
                "radix must be from 2 to 256, group_size positive and radix^group_size below "
                f"2^63, got {radix}^{group_size}"
            )
        return _Groups(radix, group_size)

    @property
    def width(self) -> int:
        return int(self.radix**self.size - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return self.radix ** np.arange(self.size, dtype=np.int64)

    def words(self, count: Dim, word: DType) -> Dim:
        word_bits = _word_bits(word)
        return ((count + self.size - 1) // self.size * self.width + word_bits - 1) // word_bits


def split_bytes(packed: Array, bits: int) -> Array:
    """Each byte along the last axis as its fields of `bits` bits, the lowest first."""
    if bits not in (1, 2, 4, 8):
        raise ValueError(f"bits must be 1, 2, 4 or 8, got {bits}")
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return _join_last(np.stack(fields, axis=-1))


def _join_last(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _rows_of(x: Array, width: int) -> Array:
    """The last axis cut into rows of `width`, the last of them filled up with zeros."""
    rows = -(-x.shape[-1] // width)
    padded = np.zeros((*x.shape[:-1], rows * width), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded.reshape(*x.shape[:-1], rows, width)


def _to_bits(numbers: Array, width: int) -> Array:
    octets = numbers.astype(numbers.dtype.newbyteorder("<"))[..., None].view(np.uint8)
    return _join_last(np.unpackbits(octets, axis=-1, count=width, bitorder="little"))


def _from_bits(stream: Array, width: int, dtype: DType) -> Array:
    octets = np.packbits(_rows_of(stream, width), axis=-1, bitorder="little")
    whole = _join_last(_rows_of(octets, dtype.itemsize))
    return whole.view(dtype.newbyteorder("<"))[..., 0].astype(dtype)


def _with_length(call: Call, length: Dim) -> Shape | None:
    shape = call[0].shape
    if shape is None:
        return None
    axis = normalize_axis(call.attributes["axis"], len(shape))
    return (*shape[:axis], length, *shape[axis + 1 :])


def _infer_pack(call: Call) -> Spec:
    given, shape = call.attributes, call[0].shape
    word = from_code(given["output_type"])
    if shape is None:
        return Spec(word)
    groups = _Groups.of(given["bits"], given["radix"], given["group_size"])
    count = shape[normalize_axis(given["axis"], len(shape))]
    return Spec(word, _with_length(call, groups.words(count, word)))


@op("Pack", since=29, infer=_infer_pack)
def pack(
    x: Array,
    /,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    groups, word = _Groups.of(bits, radix, group_size), from_code(output_type)
    codes = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
    if (largest := int(codes.max(initial=0))) >= groups.radix:
        raise ValueError(f"codes must be below {groups.radix}, got {largest}")
    stream = _to_bits(_rows_of(codes, groups.size) @ groups.place_values, groups.width)
    return np.moveaxis(_from_bits(stream, _word_bits(word), word), -1, axis)


def _infer_unpack(call: Call) -> Spec:
    count = call[1].dims
    return Spec(UINT8, _with_length(call, count[0] if count else sizes.unknown()))


@op("Unpack", since=29, infer=_infer_unpack)
def unpack(
    x: Array,
    count: Array,
    /,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    groups = _Groups.of(bits, radix, group_size)
    words = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
    if count.ndim or count < 0:
        raise ValueError("count must be a scalar that is not negative")
    length = int(count)
    if (needed := groups.words(length, x.dtype)) != words.shape[-1]:
        raise ValueError(f"{length} codes take {needed} words, got {words.shape[-1]}")
    stream = _to_bits(words, _word_bits(x.dtype))[..., : -(-length // groups.size) * groups.width]
    numbers = _from_bits(stream, groups.width, np.dtype(np.int64))
    if (largest := int(numbers.max(initial=0))) >= groups.radix**groups.size:
        raise ValueError(f"a group must be below {groups.radix}^{groups.size}, got {largest}")
    codes = (numbers[..., None] // groups.place_values % groups.radix).astype(UINT8)
    return np.moveaxis(_join_last(codes)[..., :length], -1, axis)
