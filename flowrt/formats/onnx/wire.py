"""Parse an ONNX file without reading its large tensors into memory.

Protobuf's parser copies every byte. So it is given a skeleton: the same model, with each large
`raw_data` replaced by a placeholder that holds its offset and length.
"""

import os
import struct
from typing import BinaryIO

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LARGE = 4096
_MAX_DEPTH = 100  # protobuf's own
_PLACEHOLDER = struct.Struct("<16sQQ")

# The fields, by their numbers in onnx.proto, that lead to raw data or to deep nesting.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 11: "value", 12: "value", 13: "value", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {9: "raw"},
    "value": {2: "type"},
    "type": {4: "container", 5: "map", 9: "container"},
    "container": {1: "type"},
    "map": {2: "type"},
}

# Fields past these counts are passed to protobuf as they are. An attribute or a tensor with many
# fields holds a long list of numbers or strings, which is slow to step through in Python.
_MAX_FIELDS = 1_000_000
_MAX_LEAF_FIELDS = 100


class WireError(ValueError):
    """The bytes are not protobuf."""


class SkeletonReader:
    def __init__(self, stream: BinaryIO, *, large: int = _LARGE) -> None:
        self._stream = stream
        self._large = large
        self._size = stream.seek(0, os.SEEK_END)
        self._fields_left = _MAX_FIELDS
        self._mark = os.urandom(16)  # random, so that no model can forge a placeholder

    def skeleton(self) -> bytes:
        return self._message("model", 0, self._size, depth=0)

    def place(self, raw_data: bytes) -> tuple[int, int] | None:
        """The offset and length in a tensor's `raw_data`, or None if it is not a placeholder."""
        if len(raw_data) != _PLACEHOLDER.size or not raw_data.startswith(self._mark):
            return None
        _, offset, length = _PLACEHOLDER.unpack(raw_data)
        return offset, length

    def _message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise WireError(
                f"its subgraphs or types nest past protobuf's limit of {_MAX_DEPTH} messages"
            )
        pieces = []
        position = copied_to = start
        for _ in range(_MAX_LEAF_FIELDS if kind in ("attribute", "tensor") else _MAX_FIELDS):
            if position == end or self._fields_left == 0:
                break
            self._fields_left -= 1
            tag, body, after = self._field(position, end)
            inner = _ROUTES[kind].get(tag >> 3)
            if inner and tag & 7 == _DELIMITED and after - body >= self._large:
                if inner == "raw":
                    content = _PLACEHOLDER.pack(self._mark, body, after - body)
                else:
                    content = self._message(inner, body, after, depth + 1)
                pieces += [self._copy(copied_to, position), _varint(tag), _varint(len(content))]
                pieces.append(content)
                copied_to = after
            position = after
        return b"".join([*pieces, self._copy(copied_to, end)])

    def _field(self, start: int, end: int) -> tuple[int, int, int]:
        """A field's tag, and where its content starts and ends."""
        self._stream.seek(start)
        tag = self._read_varint()
        wire_type = tag & 7
        if tag < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise WireError(f"it is damaged at byte {start:,}")
        if wire_type in (_FIXED64, _FIXED32):
            length = 8 if wire_type == _FIXED64 else 4
        else:
            value = self._read_varint()
            length = value if wire_type == _DELIMITED else 0
        body = self._stream.tell()
        if body + length <= end:
            return tag, body, body + length
        if end < self._size:
            raise WireError(f"it is damaged at byte {start:,}")
        raise WireError(
            f"it is truncated: it ends after {end:,} bytes, of at least {body + length:,}"
        )

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._stream.read(1)
            if not byte:
                raise WireError(f"it is truncated: it ends after {self._size:,} bytes, in a field")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise WireError(f"it is damaged at byte {self._stream.tell():,}")

    def _copy(self, start: int, end: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(end - start)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
