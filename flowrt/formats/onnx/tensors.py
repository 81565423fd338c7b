"""TensorProtos as weights, with every size checked before anything is allocated.

A damaged tensor raises ValueError, to which the caller adds where it was found.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter

import numpy as np
from onnx import GraphProto, SparseTensorProto, TensorProto, helper

from flowrt.formats.extents import Extent
from flowrt.formats.limits import MAX_DENSIFIED_BYTES
from flowrt.formats.onnx.declarations import blame, check_shape, text
from flowrt.graph import Weight
from flowrt_kernels import dtypes
from flowrt_kernels.dtypes import BOOL, INT64, STRING, Array, DType
from flowrt_kernels.specs import MAX_CONTENT, Spec

_PACKED_BITS: dict[int, int] = {
    TensorProto.UINT4: 4,
    TensorProto.INT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.UINT2: 2,
    TensorProto.INT2: 2,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}


# Finds a tensor's raw or external bytes, given how many it needs. None if it has neither.
Locate = Callable[[TensorProto, int], Extent | None]


def read_initializers(proto: GraphProto, locate: Locate) -> dict[str, Weight]:
    """A repeated or nameless initializer is accepted, because some exporters write them."""
    named: list[tuple[str, TensorProto | SparseTensorProto]]
    named = [(text(tensor.name), tensor) for tensor in proto.initializer]
    named += [(text(sparse.values.name), sparse) for sparse in proto.sparse_initializer]
    weights: dict[str, Weight] = {}
    for name, tensor in filter(itemgetter(0), named):
        with blame(f"initializer {name!r}"):
            if isinstance(tensor, TensorProto):
                weight = read_tensor(tensor, locate)
            else:
                weight = read_sparse_tensor(tensor, locate)
            if name in weights and not _same_weight(weights[name], weight):
                raise ValueError("it is defined twice, with different values")
        weights[name] = weight
    return weights


def read_tensor(tensor: TensorProto, locate: Locate) -> Weight:
    code, shape = tensor.data_type, tuple(tensor.dims)
    dtype = dtypes.from_code(code)
    check_shape(shape)
    count = math.prod(shape)
    if dtype == STRING:
        _require(count, len(tensor.string_data), "strings", Spec(dtype, shape))
        strings = [decode(string) for string in tensor.string_data]
        return Weight.of(np.array(strings, STRING).reshape(shape))
    bits = _PACKED_BITS.get(code, 8 * dtype.itemsize)
    length = -(-count * bits // 8)
    extent = locate(tensor, length)
    if extent is None:
        return Weight.of(_from_typed_field(tensor, dtype, shape, bits))
    _require(length, extent.length, "bytes", Spec(dtype, shape))
    key = f"{extent.key}:{code}:{shape}"
    weight = _weight(key, dtype, shape, lambda: _from_bytes(extent.read(), dtype, shape, bits))

    def load_range(start: int, stop: int) -> Array:
        part = extent.source.read(extent.offset + start * bits // 8, (stop - start) * bits // 8)
        return _from_bytes(part, dtype, (stop - start,), bits)

    return replace(weight, load_range=load_range) if bits >= 8 and count > MAX_CONTENT else weight


def read_sparse_tensor(sparse: SparseTensorProto, locate: Locate) -> Weight:
    shape = tuple(sparse.dims)
    check_shape(shape)
    values = read_tensor(sparse.values, locate)
    if math.prod(shape) * values.dtype.itemsize > MAX_DENSIFIED_BYTES:
        raise ValueError(
            f"as a dense {Spec(values.dtype, shape)} it is past the limit of "
            f"{MAX_DENSIFIED_BYTES:,} bytes"
        )
    indices = read_tensor(sparse.indices, locate).read() if values.size else np.empty(0, INT64)
    positions = _flat_positions(indices, values.size, shape)

    def densify(elements: Array, positions: Array) -> Array:
        dense = np.zeros(math.prod(shape), elements.dtype)
        if elements.dtype == STRING:
            dense[:] = ""
        dense[positions] = elements.ravel()
        return dense.reshape(shape)

    dtype = values.dtype
    dense = Weight.derived("dense", densify, values, Weight.of(positions), dtype=dtype, shape=shape)
    return _weight(dense.key, dtype, shape, dense.load)


def decode(string: bytes) -> str:
    """Invalid UTF-8 is kept as surrogate escapes, as in file names."""
    return string.decode(errors="surrogateescape")


def _weight(key: str, dtype: DType, shape: tuple[int, ...], load: Callable[[], Array]) -> Weight:
    # Small tensors are read now and keyed by content, so that rewrites see equal ones as equal.
    if math.prod(shape) <= MAX_CONTENT:
        return Weight.of(load())
    return Weight(key, dtype, shape, load)


def _same_weight(a: Weight, b: Weight) -> bool:
    if a.key == b.key:
        return True
    return a.dtype == b.dtype and np.array_equal(a.read(), b.read(), equal_nan=a.dtype.kind == "f")


def _require(needed: int, found: int, unit: str, spec: Spec) -> None:
    if needed != found:
        raise ValueError(f"{spec} needs {needed:,} {unit}, but it holds {found:,}")


def _from_bytes(raw: Array, dtype: DType, shape: tuple[int, ...], bits: int) -> Array:
    if bits < 8:
        raw = _unpack(raw, bits)[: math.prod(shape)]
    elements = raw != 0 if dtype == BOOL else raw.view(dtype)
    return np.require(elements, requirements="A").reshape(shape)


def _unpack(packed: Array, bits: int) -> Array:
    """Unpack a little-endian stream of `bits`-bit fields, to one byte each."""
    group_bits = math.lcm(bits, 8)
    groups = np.pad(packed, (0, -len(packed) % (group_bits // 8))).reshape(-1, group_bits // 8)
    fields = np.empty((len(groups), group_bits // bits), np.uint8)
    for index in range(fields.shape[1]):
        byte, shift = divmod(index * bits, 8)
        field = groups[:, byte] >> shift
        if shift + bits > 8:
            field |= groups[:, byte + 1] << (8 - shift)
        fields[:, index] = field & (2**bits - 1)
    return fields.ravel()


def _from_typed_field(
    tensor: TensorProto, dtype: DType, shape: tuple[int, ...], bits: int
) -> Array:
    field = helper.tensor_dtype_to_field(tensor.data_type)
    stored = dtypes.from_onnx_name(field.removesuffix("_data"))  # such as int32 for int32_data
    numbers: Array = np.array(getattr(tensor, field), stored)
    if bits == 6:  # packed in raw data only
        numbers, bits = numbers & 0x3F, 8
    if numbers.dtype.kind != "f":  # each holds the bits of one element, or one byte of packed ones
        numbers = (numbers != 0 if dtype == BOOL else numbers).astype(f"u{dtype.itemsize}")
    needed = -(-math.prod(shape) * bits // (8 * numbers.itemsize))
    _require(needed, len(numbers), f"numbers in {field}", Spec(dtype, shape))
    return _from_bytes(numbers.view(np.uint8), dtype, shape, bits)


def _flat_positions(indices: Array, count: int, shape: tuple[int, ...]) -> Array:
    if indices.dtype.kind != "i" or indices.shape not in ((count,), (count, len(shape))):
        raise ValueError(
            f"its indices must be int64[{count}] or int64[{count},{len(shape)}], "
            f"got {Spec(indices.dtype, indices.shape)}"
        )
    bounds = np.array(shape if indices.ndim == 2 else math.prod(shape), INT64)
    if ((indices < 0) | (indices >= bounds)).any():
        raise ValueError(f"an index lies outside its shape {list(shape)}")
    if indices.ndim == 1:
        return indices
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], INT64)
    positions: Array = indices @ strides
    return positions
