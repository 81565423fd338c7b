"""Load a `Model` from a path, a URL, the Hugging Face Hub, bytes or a ModelProto, in any format."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from flowrt.errors import Fail, InvalidGraph, InvalidProtobuf
from flowrt.formats import hub, urls
from flowrt.formats.extents import Bytes, Extent, MemoryBytes, open_file
from flowrt.formats.limits import MAX_COPIED_BYTES, MAX_PROTOBUF_BYTES
from flowrt.formats.onnx.builder import build_graph
from flowrt.formats.onnx.declarations import blame, read_type, text
from flowrt.formats.onnx.external import ExternalData
from flowrt.formats.onnx.scopes import UniqueNames
from flowrt.formats.onnx.tensors import Locate
from flowrt.formats.onnx.versions import NEWEST_IR_VERSION
from flowrt.formats.onnx.wire import SkeletonReader, WireError
from flowrt.formats.signatures import recognize
from flowrt.graph import Weight
from flowrt.graph.model import Model, ModelMetadata
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.sizes import Size
from flowrt_kernels.specs import Spec

if TYPE_CHECKING:
    from flowrt.formats.webnn.network import Network

ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Model
)

_SUFFIXES = {".pfm": "pfm", ".webnn": "webnn", ".json": "webnn"}
_BEGINNINGS = {
    "pfm": rb"PFM\0",
    "webnn": rb'(\xef\xbb\xbf)?(\s|#[^\r\n]*+)*+(webnn_graph|\{\s*"format"\s*:\s*"webnn)',
}
_BEGINNING_BYTES = 2**14
_IN_MEMORY = "the data given"


def load_model(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> Model:
    """Read a path, an fsspec URL, `hf://owner/repo[@revision]/path`, bytes or a ModelProto.

    A file or bytes may hold ONNX, `.webnn` or `.pfm`, and a file named `.pt2` may hold a program of
    PyTorch's. `data_folder` is where an ONNX model in memory keeps its external data.
    """
    return to_model(parse_model(source, data_folder))


@dataclass(frozen=True)
class ParsedOnnx:
    """A parsed ONNX model. Large tensors are placeholders in it, whose bytes `locate` finds."""

    proto: ModelProto
    locate: Locate
    folder: Path | None
    """The folder of its external data."""
    path: str | None = None


def to_model(parsed: ParsedOnnx | Model) -> Model:
    if isinstance(parsed, Model):
        return parsed
    return replace(_convert(parsed.proto, parsed.locate), path=parsed.path)


def parse_model(
    source: ModelSource, data_folder: str | os.PathLike[str] | None = None
) -> ParsedOnnx | Model:
    """The first half of `load_model`. Formats other than ONNX give their `Model` at once."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return _parse_file(_ModelFile.open(os.fsdecode(source)))
    folder = None if data_folder is None else Path(data_folder)
    if isinstance(source, ModelProto):
        return parse_proto(source, folder)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse_content(_ModelFile(MemoryBytes(bytes(source)), _IN_MEMORY), folder)
    raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, got {type(source).__name__}")


def parse_proto(proto: ModelProto, folder: Path | None = None) -> ParsedOnnx:
    return ParsedOnnx(proto, partial(_locate, ExternalData(folder)), folder)


def load_network(name: str, weights: Path | None, manifest: Path | None) -> Network:
    """A `.webnn` file as WebNN's own operations, which can be saved again."""
    return _read_network(_ModelFile.open(name), weights, manifest)


@contextmanager
def as_onnx_file(name: str | None) -> Iterator[str | None]:
    """A model's file for another runtime: itself if it is ONNX, or else a temporary export."""
    if name is None or (file := _ModelFile.open(name)).format == "onnx":
        yield name
        return
    from flowrt.formats.onnx.export import save_onnx

    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "model.onnx")
        save_onnx(to_model(_parse_file(file)), exported)
        yield str(exported)


@dataclass(frozen=True)
class _ModelFile:
    content: Bytes
    label: str
    path: Path | None = None
    fetch: Callable[[str], Path] | None = None
    """Downloads another file from the same folder."""
    shown_path: str | None = None

    @staticmethod
    def open(name: str) -> _ModelFile:
        if urls.scheme(name) and not name.startswith(hub.SCHEME):
            copies = urls.RemoteModel(name)
            path = copies.download()
            content = open_file(path, "the model", copy_up_to=MAX_COPIED_BYTES)
            return _ModelFile(content, repr(urls.shown(name)), path, copies.neighbour, str(path))
        remote = hub.HubFile.parse(name) if name.startswith(hub.SCHEME) else None
        path = remote.download() if remote else Path(name)
        content = open_file(path, "the model", copy_up_to=MAX_COPIED_BYTES)
        if remote is None:
            return _ModelFile(content, repr(name), path, None, name)
        return _ModelFile(
            content, repr(name), path, lambda n: remote.neighbour(n, path).download(), str(path)
        )

    @property
    def format(self) -> str:
        """Detected from the first bytes, or for a damaged file from its name."""
        # Loading one can run code, so only a file that is named as one is taken for it.
        if self.path and self.path.suffix.lower() == ".pt2":
            return "pt2"
        head = self.content.read(0, min(self.content.size, _BEGINNING_BYTES)).tobytes()
        claimed = _SUFFIXES.get(self.path.suffix.lower(), "onnx") if self.path else "onnx"
        return next((kind for kind, start in _BEGINNINGS.items() if re.match(start, head)), claimed)


def _parse_file(file: _ModelFile) -> ParsedOnnx | Model:
    return replace(_parse_content(file, file.path and file.path.parent), path=file.shown_path)


def _parse_content(file: _ModelFile, folder: Path | None) -> ParsedOnnx | Model:
    match file.format:
        case "pfm":
            import_whole("flowrt.formats.pfm")
            from flowrt.formats.pfm import read_pfm

            return read_pfm(file.content, file.label)
        case "pt2":
            # By name, since the front end for PyTorch is an extra and lies above this layer.
            with file.content.stream() as stream:
                model: Model = import_whole("flowrt.torch.pt2").read_pt2(stream, file.label)
            return model
        case "webnn":
            return _read_network(file, None, None).model()
    external = ExternalData(folder, file.path, file.fetch)
    return ParsedOnnx(*_parse(file.content, file.label, external), folder)


def _read_network(file: _ModelFile, weights: Path | None, manifest: Path | None) -> Network:
    import_whole("flowrt.formats.webnn.read")
    from flowrt.formats.webnn.read import read_webnn
    from flowrt.formats.webnn.weights import Sidecar

    return read_webnn(file.content, file.label, Sidecar(file.path, weights, manifest, file.fetch))


def _parse(content: Bytes, label: str, external: ExternalData) -> tuple[ModelProto, Locate]:
    try:
        proto, reader = _parse_skeleton(content)
    except WireError as error:
        cause = recognize(content) or error
        raise InvalidProtobuf(f"{label} is not an ONNX model: {cause}") from None

    def locate(tensor: TensorProto, needed: int) -> Extent | None:
        place = reader.place(tensor.raw_data)
        return Extent(content, *place) if place else _locate(external, tensor, needed)

    return proto, locate


def _parse_skeleton(content: Bytes) -> tuple[ModelProto, SkeletonReader]:
    if content.size > MAX_PROTOBUF_BYTES:
        raise WireError("it is past protobuf's limit of 2 GiB; save its weights as external data")
    with content.stream() as stream:
        reader = SkeletonReader(stream)
        try:
            proto = ModelProto.FromString(reader.skeleton())
        except DecodeError:
            SkeletonReader(stream, large=0).skeleton()  # a full walk may find the damaged byte
            raise WireError("it is damaged") from None
    if not proto.HasField("graph"):
        raise WireError("it holds no graph, so it is truncated or another kind of protobuf")
    return proto, reader


def _locate(external: ExternalData, tensor: TensorProto, needed: int) -> Extent | None:
    if raw := tensor.raw_data:
        return Extent(MemoryBytes(raw), 0, len(raw))
    return external.extent(tensor, needed) if tensor.data_location == tensor.EXTERNAL else None


def _convert(proto: ModelProto, locate: Locate) -> Model:
    _check_header(proto)
    graph, defaults = build_graph(proto, locate)
    for name, default in defaults.items():
        graph.specs[name] = _spec_with_default(name, graph.specs[name], default)
    outputs: dict[str, Spec] = {}
    spare_names = UniqueNames(graph.outputs)
    for name, declared in zip(graph.outputs, proto.graph.output, strict=True):
        with blame(f"output {name!r}"):
            # An output that is listed twice appears twice in the results.
            outputs[spare_names.claim(name) if name in outputs else name] = read_type(declared.type)
    inputs = {name: graph.specs[name] for name in graph.inputs}
    denotations = {
        text(value.name): tuple(text(dim.denotation) for dim in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    }
    return Model(graph, inputs, outputs, defaults, _metadata(proto), denotations=denotations)


def _check_header(proto: ModelProto) -> None:
    if not proto.HasField("graph"):
        raise InvalidGraph("the model has no graph")
    if proto.ir_version < 1:
        raise InvalidGraph("the model states no IR version")
    if proto.ir_version > NEWEST_IR_VERSION:
        raise Fail(
            f"the model has IR version {proto.ir_version}, and the newest that flowrt implements "
            f"is {NEWEST_IR_VERSION}; export it for an older one, or upgrade flowrt"
        )
    if proto.ir_version > 2 and not proto.opset_import:
        raise InvalidGraph("the model imports no opset; a file truncated near its end does this")


def _spec_with_default(name: str, declared: Spec, default: Weight) -> Spec:
    """Rewrites trust an input's declaration, so its default must fit as any feed must."""
    fits = declared.kind == "tensor" and (declared.dtype is None or declared.dtype == default.dtype)
    if declared.shape is not None:
        pairs = zip(declared.shape, default.shape, strict=False)
        fits &= declared.rank == len(default.shape)
        fits &= all(isinstance(dim, Size) or dim == size for dim, size in pairs)
    if not fits:
        given = Spec(default.dtype, default.shape)
        raise InvalidGraph(f"input {name!r} is declared {declared}, but its initializer is {given}")
    return Spec(default.dtype, declared.shape)


def _metadata(proto: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=text(proto.producer_name),
        graph_name=text(proto.graph.name),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        graph_description=text(proto.graph.doc_string),
        version=proto.model_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in proto.metadata_props},
    )
