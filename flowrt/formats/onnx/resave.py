"""Save a loaded model as an ONNX file that needs nothing from where the model came from.

The file holds the model's own operators. flowrt's rewritten graph would not do: it has private
operators, and assumes things about the feeds that only a session can check.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto, numpy_helper

from flowrt.errors import Fail, InvalidArgument
from flowrt.formats.limits import MAX_PROTOBUF_BYTES
from flowrt.formats.load import ParsedOnnx, parse_proto
from flowrt.formats.onnx.declarations import blame, text
from flowrt.formats.onnx.export import to_proto
from flowrt.formats.onnx.external import real_path
from flowrt.formats.onnx.normalize import normalize
from flowrt.formats.onnx.protos import all_initializers, other_tensors, raw_data
from flowrt.formats.onnx.tensors import Locate, read_tensor
from flowrt.graph import Weight
from flowrt.graph.model import Model
from flowrt_kernels.dtypes import Array

# Runtimes map external tensors into memory, and their kernels expect aligned addresses.
_ALIGNMENT = 64
_DATA_FIELDS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "external_data",
    "data_location",
)


@dataclass(frozen=True)
class DataFile:
    """Where initializers of at least `least_bytes` go."""

    name: str | None = None
    """Relative to the saved model. With None, only a model too large for protobuf gets one."""
    least_bytes: int = 1024


def resave(
    parsed: ParsedOnnx | Model,
    model: Model,
    replaced: Mapping[str, Array],
    path: Path,
    data: DataFile,
) -> None:
    """Save `parsed` with the input sizes of `model`, and with `replaced` as those initializers.

    Files are written under other names and then moved, so `path` may be the model's own.
    """
    if isinstance(parsed, Model):
        if parsed.path and real_path(Path(parsed.path)) == real_path(path):
            raise InvalidArgument(f"saving as {str(path)!r} would change the model's format")
        parsed = parse_proto(to_proto(model))
    proto = ModelProto()
    proto.CopyFrom(parsed.proto)
    proto.ClearField("training_info")
    normalize(proto)
    _fix_sizes(proto, model)
    _replace_initializers(proto, replaced)
    try:
        _write(proto, parsed, path, data)
    except OSError as error:
        raise Fail(f"cannot save the model as {str(path)!r}: {error.strerror or error}") from error


def _fix_sizes(proto: ModelProto, model: Model) -> None:
    for value in proto.graph.input:
        spec = model.inputs.get(text(value.name))
        shape = () if spec is None else spec.shape or ()
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=False):
            if isinstance(size, int):
                dim.dim_value = size


def _replace_initializers(proto: ModelProto, replaced: Mapping[str, Array]) -> None:
    for tensor in proto.graph.initializer:
        if (name := text(tensor.name)) in replaced:
            tensor.CopyFrom(numpy_helper.from_array(replaced[name], name))


def _write(proto: ModelProto, parsed: ParsedOnnx, path: Path, data: DataFile) -> None:
    initializers = _weights(all_initializers(proto), parsed.locate)
    tensors = initializers + _weights(other_tensors(proto), parsed.locate)
    source_data = {
        real_path(parsed.folder / text(entry.value))
        for tensor in [*all_initializers(parsed.proto), *other_tensors(parsed.proto)]
        for entry in tensor.external_data
        if parsed.folder and entry.key == "location"
    }
    if path.is_dir():
        raise InvalidArgument(f"cannot save the model as {str(path)!r}, which is a folder")
    if real_path(path) in source_data:
        raise InvalidArgument(f"saving as {str(path)!r} would overwrite the model's external data")
    too_large = sum(weight.nbytes for _, weight in tensors) > 0.9 * MAX_PROTOBUF_BYTES
    movable = tensors if too_large else initializers if data.name else []
    moved = {id(tensor) for tensor, weight in movable if weight.nbytes >= max(data.least_bytes, 1)}
    name = data.name or f"{path.name}.data"
    data_path = _data_path(name, path, parsed) if moved else None
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".flowrt-") as staging:
        new_model, new_data = Path(staging, "model"), Path(staging, "data")
        if data_path and real_path(data_path) in source_data and data_path.exists():
            # The source goes on reading this file, so its bytes must keep their offsets.
            shutil.copyfile(data_path, new_data)
        with new_data.open("a+b") as file:
            kept = file.tell()
            places: dict[str, tuple[int, int]] = {}  # equal weights are stored once
            for tensor, weight in tensors:
                if id(tensor) in moved:
                    if weight.key not in places:
                        places[weight.key] = _place(tensor, raw_data(weight.read()), file, kept)
                    _refer(tensor, name, *places[weight.key])
                else:
                    _clear_data(tensor)
                    tensor.raw_data = bytes(raw_data(weight.read()))
        new_model.write_bytes(_serialized(proto))
        if data_path:
            new_data.replace(data_path)
        new_model.replace(path)


def _weights(tensors: Iterable[TensorProto], locate: Locate) -> list[tuple[TensorProto, Weight]]:
    """Strings are left out, since they have no raw form and stay as they are."""
    found = []
    for tensor in tensors:
        if tensor.data_type != TensorProto.STRING:
            with blame(f"tensor {text(tensor.name)!r}"):
                found.append((tensor, read_tensor(tensor, locate)))
    return found


def _data_path(name: str, path: Path, parsed: ParsedOnnx) -> Path:
    relative = PureWindowsPath(name)  # which splits at both kinds of slash
    if relative.anchor or ".." in relative.parts or "\0" in name:
        raise InvalidArgument(f"the data file must lie in the saved model's folder, got {name!r}")
    data_path = path.parent / name
    if real_path(data_path) in (real_path(path), parsed.path and real_path(Path(parsed.path))):
        raise InvalidArgument(f"the data file {name!r} would overwrite the model")
    return data_path


def _place(tensor: TensorProto, content: memoryview, file: BinaryIO, kept: int) -> tuple[int, int]:
    """Append the content, unless the first `kept` bytes hold it. Returns its offset and length."""
    stated = {entry.key: entry.value for entry in tensor.external_data}.get("offset") or "0"
    if tensor.external_data and stated.isdecimal() and int(stated) + len(content) <= kept:
        file.seek(int(stated))
        if file.read(len(content)) == bytes(content):
            return int(stated), len(content)
    file.write(bytes(-file.seek(0, os.SEEK_END) % _ALIGNMENT))
    return file.tell(), file.write(content)


def _refer(tensor: TensorProto, name: str, offset: int, length: int) -> None:
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": name, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _clear_data(tensor: TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


def _serialized(proto: ModelProto) -> bytes:
    with contextlib.suppress(EncodeError):
        if len(content := proto.SerializeToString()) <= MAX_PROTOBUF_BYTES:
            return content
    raise Fail("the model is past protobuf's limit of 2 GiB; let smaller tensors go to a data file")
