"""The bytes of a `.pfm` file as records, with every count checked before it is trusted."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from onnx import TensorProto

from flowrt.errors import Fail, InvalidGraph
from flowrt.formats.extents import Bytes, Extent
from flowrt.formats.onnx.declarations import printable
from flowrt.formats.onnx.tensors import read_tensor
from flowrt.formats.signatures import recognize
from flowrt.graph import Weight
from flowrt_kernels import dtypes
from flowrt_kernels.dtypes import DType

Item = TypeVar("Item")

_MAGIC = b"PFM\0"
_NEWEST_VERSION = 1

# PyFlameRT's own limits.
_MAX_STRING_BYTES = 10 * 2**20
_MAX_TENSOR_BYTES = 2**32
_MAX_RANK = 16
_MAX_SIZE = 10**8
_MAX_ITEMS = 10**6
_MAX_ATTRIBUTES = 1000

_TYPE_CODES = [
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.BFLOAT16,
    TensorProto.DOUBLE,
    TensorProto.INT64,
    TensorProto.INT32,
    TensorProto.INT16,
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.BOOL,
]


class Ints(tuple[int, ...]):
    """A list attribute keeps its type even when it is empty."""


class Floats(tuple[float, ...]):
    pass


@dataclass(frozen=True)
class Declaration:
    offset: int
    name: str
    dtype: DType
    dims: tuple[int, ...]
    """A negative size is dynamic."""


@dataclass(frozen=True)
class Initializer:
    offset: int
    name: str
    weight: Weight


@dataclass(frozen=True, eq=False)
class NodeRecord:
    offset: int
    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Records:
    name: str
    inputs: list[Declaration]
    outputs: list[Declaration]
    initializers: list[Initializer]
    nodes: list[NodeRecord]


def read_records(content: Bytes, label: str) -> Records:
    with content.stream() as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            cause = recognize(content) or "it looks like an ONNX model; name it .onnx"
            raise InvalidGraph(f"{label} is not a .pfm file, which begins with 'PFM\\0': {cause}")
        reader = _Reader(content, stream)
        try:
            return reader.records(label)
        except ValueError as error:
            place = f"{label}, byte {reader.field_start:,}, in {reader.part}"
            raise InvalidGraph(f"{place}: {error}") from None


class _Reader:
    def __init__(self, content: Bytes, stream: BinaryIO) -> None:
        self._content = content
        self._stream = stream
        self.field_start = 0
        self.part = "the header"

    def records(self, label: str) -> Records:
        version = self._number("I")
        if version > _NEWEST_VERSION:
            raise Fail(
                f"{label} has .pfm version {version} at byte 4, and the newest known is "
                f"{_NEWEST_VERSION}; upgrade flowrt"
            )
        return Records(
            self._string(),
            self._section("input", self._declaration),
            self._section("output", self._declaration),
            self._section("initializer", self._initializer),
            self._section("node", self._node),
        )

    def _section(self, kind: str, read: Callable[[int, str], Item]) -> list[Item]:
        self.part = f"the list of {kind}s"
        items = []
        for index in range(self._count(f"{kind}s", _MAX_ITEMS)):
            self.part = f"{kind} {index}"
            offset, name = self._stream.tell(), self._string()
            self.part = f"{kind} {index} ('{printable(name)}')"
            items.append(read(offset, name))
        return items

    def _declaration(self, offset: int, name: str) -> Declaration:
        return Declaration(offset, name, dtypes.from_code(self._type_code()), self._dims())

    def _initializer(self, offset: int, name: str) -> Initializer:
        header = TensorProto(data_type=self._type_code(), dims=self._dims())
        length = self._count("bytes", _MAX_TENSOR_BYTES)
        extent = Extent(self._content, self._stream.tell(), length)
        self._require_left(length)
        self._stream.seek(extent.offset + length)
        return Initializer(offset, name, read_tensor(header, lambda *_: extent))

    def _node(self, offset: int, name: str) -> NodeRecord:
        op = self._string()
        inputs = [self._string() for _ in range(self._count("inputs", _MAX_ITEMS))]
        outputs = [self._string() for _ in range(self._count("outputs", _MAX_ITEMS))]
        count = self._count("attributes", _MAX_ATTRIBUTES)
        attributes = {self._string(): self._attribute() for _ in range(count)}
        return NodeRecord(offset, name, op, inputs, outputs, attributes)

    def _attribute(self) -> Any:
        match tag := self._number("I"):
            case 0:
                return self._number("q")
            case 1:
                return self._number("f")
            case 2:
                return self._string()
            case 3:
                return Ints(self._numbers("q", self._count("numbers", _MAX_ITEMS)))
            case 4:
                return Floats(self._numbers("f", self._count("numbers", _MAX_ITEMS)))
            case 255:  # a list of strings, which the writer leaves out
                return None
        raise ValueError(f"an attribute's tag must be 0 to 4 or 255, got {tag}")

    def _type_code(self) -> int:
        code: int = self._number("I")
        if code >= len(_TYPE_CODES):
            raise ValueError(f"an element type must be 0 to {len(_TYPE_CODES) - 1}, got {code}")
        return _TYPE_CODES[code]

    def _dims(self) -> tuple[int, ...]:
        dims = self._numbers("q", self._count("axes", _MAX_RANK))
        if max(dims, default=0) > _MAX_SIZE:
            raise ValueError(f"the shape {list(dims)} has a size past the limit of {_MAX_SIZE:,}")
        return dims

    def _string(self) -> str:
        raw = self._take(self._count("bytes of text", _MAX_STRING_BYTES))
        return raw.decode(errors="backslashreplace")

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            raise ValueError(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, length: int) -> bytes:
        self.field_start = self._stream.tell()
        self._require_left(length)
        return self._stream.read(length)

    def _require_left(self, length: int) -> None:
        left = self._content.size - self._stream.tell()
        if length > left:
            raise ValueError(f"the file is truncated: {length:,} bytes are needed, {left:,} remain")
