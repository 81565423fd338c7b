"""A graph's constants: written in the file, or kept in a safetensors file or a blob beside it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto
from safetensors import SafetensorError, safe_open

from flowrt.errors import NoSuchFile
from flowrt.formats.assembly import repeated
from flowrt.formats.extents import Extent, MemoryBytes, open_file
from flowrt.formats.limits import MAX_COPIED_BYTES
from flowrt.formats.onnx.declarations import printable
from flowrt.formats.onnx.tensors import read_tensor
from flowrt.formats.signatures import LFS_ADVICE, is_lfs_pointer
from flowrt.formats.webnn.arguments import Number, converted, converter, fixed_shape
from flowrt.formats.webnn.datatypes import FLOATS, NIBBLES, SHORT_NAMES, saturated
from flowrt.formats.webnn.document import Declaration, ParseError
from flowrt.formats.webnn.json_form import parse_json
from flowrt.formats.webnn.vocabulary import sanitized
from flowrt.graph import Weight
from flowrt_kernels import dtypes
from flowrt_kernels.dtypes import FLOAT32, DType
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec

_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class _Stored:
    extent: Extent
    dtype: str | None = None
    """The type's name in safetensors. A raw blob records neither type nor shape."""
    shape: list[int] | None = None


@dataclass
class Sidecar:
    """The weights of the graph at `graph_path`, opened when the first is asked for."""

    graph_path: Path | None
    weights_path: Path | None = None
    manifest_path: Path | None = None
    fetch: Callable[[str], object] | None = None
    """Downloads a file from the graph's folder, or raises NoSuchFile."""

    def weight(self, key: str, dtype: DType, shape: tuple[int, ...]) -> Weight:
        name, tensors = self._opened
        stored = tensors.get(key) or tensors.get(sanitized(key))
        if stored is None:
            raise ValueError(f"{name!r} holds no tensor '{printable(key)}'")
        if stored.dtype == "BF16" and dtype == FLOAT32 and stored.shape == list(shape):
            halves = _from_extent(stored.extent, np.dtype(ml_dtypes.bfloat16), shape)
            return Weight.derived(
                "widened", lambda a: a.astype(dtype), halves, dtype=dtype, shape=shape
            )
        wanted = (SHORT_NAMES[dtype].upper(), list(shape))
        if dtype in NIBBLES:
            wanted = ("U8", [(math.prod(shape) + 1) // 2])
        if stored.dtype and (stored.dtype, stored.shape) != wanted:
            raise ValueError(
                f"it is declared {Spec(dtype, shape)}, but {name!r} holds "
                f"{stored.dtype}{stored.shape} for it"
            )
        return _from_extent(stored.extent, dtype, shape)

    @cached_property
    def _opened(self) -> tuple[str, dict[str, _Stored]]:
        path = self.weights_path or self._beside(
            "{}.safetensors", "{}.weights", "model.safetensors", "model.weights"
        )
        if path.suffix == ".safetensors":
            tensors = _safetensors(path)
        else:
            manifest = self.manifest_path or self._beside("{}.manifest.json", "manifest.json")
            tensors = _blob(path, manifest)
        return path.name, {sanitized(key): stored for key, stored in tensors.items()} | tensors

    def _beside(self, *patterns: str) -> Path:
        if self.graph_path is None:
            raise ValueError("a graph in memory has no folder to find weights in; pass its path")
        names = [pattern.format(self.graph_path.stem) for pattern in patterns]
        for name in names:
            if self._exists(self.graph_path.with_name(name)):
                return self.graph_path.with_name(name)
        raise NoSuchFile(
            f"the weights of {str(self.graph_path)!r} are missing: "
            f"its folder has none of {', '.join(map(repr, names))}"
        )

    def _exists(self, path: Path) -> bool:
        try:
            return bool(self.fetch(path.name)) if self.fetch else path.exists()
        except NoSuchFile:
            return False


def constant_weight(declared: Declaration, sidecar: Sidecar) -> Weight:
    shape, dtype = fixed_shape(declared.shape), declared.dtype
    if declared.source == "scalar":
        number = converted("@scalar", converter(Number), declared.content)
        if dtype not in FLOATS and saturated(number, dtype) != number:
            raise ValueError(f"{dtype.name} cannot hold {number!r:.40}")
        with np.errstate(over="ignore"):
            return repeated(np.array(saturated(number, dtype), dtype), shape)
    if declared.source == "bytes":
        raw = _bytes(declared.content)
        return _from_extent(Extent(MemoryBytes(raw), 0, len(raw)), dtype, shape)
    key = declared.content if declared.source else declared.name
    return sidecar.weight(converted("@weights", converter(str), key), dtype, shape)


def _bytes(values: Any) -> bytes:
    with suppress(TypeError, ValueError):
        if isinstance(values, list):
            return bytes(values)
    raise ValueError("its bytes must be a list of numbers from 0 to 255")


def _from_extent(extent: Extent, dtype: DType, shape: tuple[int, ...]) -> Weight:
    header = TensorProto(data_type=dtypes.to_code(dtype), dims=shape)
    return read_tensor(header, lambda *_: extent)


def _open(path: Path) -> Extent:
    content = open_file(path, "the weights file", copy_up_to=MAX_COPIED_BYTES)
    if is_lfs_pointer(content):
        raise ValueError(f"{path.name!r} holds no weights: {LFS_ADVICE}")
    return Extent(content, 0, content.size)


def _safetensors(path: Path) -> dict[str, _Stored]:
    """The safetensors library only maps files, so it validates this one and extents read it."""
    content = _open(path).source
    try:
        with safe_open(path, "numpy") as file:
            keys = file.keys()
    except SafetensorError as error:
        raise ValueError(f"{path.name!r} is damaged: {printable(str(error))}") from None
    length = int.from_bytes(content.read(0, _HEADER_LENGTH_BYTES).tobytes(), "little")
    header = json.loads(content.read(_HEADER_LENGTH_BYTES, length).tobytes())

    def stored(entry: Mapping[str, Any]) -> _Stored:
        begin, end = entry["data_offsets"]
        extent = Extent(content, _HEADER_LENGTH_BYTES + length + begin, end - begin)
        return _Stored(extent, entry["dtype"], entry["shape"])

    return {key: stored(header[key]) for key in keys}


def _blob(path: Path, manifest_path: Path) -> dict[str, _Stored]:
    blob = _open(path)
    try:
        manifest = parse_json(_open(manifest_path).read().tobytes().decode("utf-8-sig"))
        places = {k: (v["byteOffset"], v["byteLength"]) for k, v in manifest["tensors"].items()}
    except (ParseError, UnicodeDecodeError) as error:
        raise ValueError(f"{manifest_path.name!r} is damaged: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            f"{manifest_path.name!r} must map `tensors` to each one's byteOffset and byteLength"
        ) from None
    for key, place in places.items():
        if not all(type(n) is int and n >= 0 for n in place) or sum(place) > blob.length:
            raise ValueError(
                f"{manifest_path.name!r} puts '{printable(key)}' outside the "
                f"{blob.length:,} bytes of {path.name!r}"
            )
    return {key: _Stored(Extent(blob.source, *place)) for key, place in places.items()}
