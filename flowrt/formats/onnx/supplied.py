"""Replace external initializers by the caller's arrays, so that their files are not read."""

from collections.abc import Mapping
from dataclasses import replace

from onnx import TensorProto

from flowrt.errors import Fail
from flowrt.formats.extents import Extent, MemoryBytes
from flowrt.formats.load import ParsedOnnx
from flowrt.formats.onnx.declarations import blame, text
from flowrt.formats.onnx.protos import all_initializers, raw_data
from flowrt.graph.model import Model
from flowrt_kernels import dtypes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import describe


def with_external_initializers(
    parsed: ParsedOnnx | Model, arrays: Mapping[str, Array]
) -> ParsedOnnx | Model:
    """The arrays are copied, so the caller may change them afterwards."""
    if not arrays:
        return parsed
    if isinstance(parsed, Model):
        raise Fail("only an ONNX model has external initializers; use add_initializer")
    external = [t for t in all_initializers(parsed.proto) if t.data_location == t.EXTERNAL]
    if unknown := sorted(arrays.keys() - {text(tensor.name) for tensor in external}):
        raise Fail(
            f"the model has no initializer {unknown[0]!r} with external data; "
            "add_initializer replaces one that the model holds itself"
        )
    for tensor in external:
        if (name := text(tensor.name)) in arrays:
            _require_fit(name, tensor, arrays[name])
    contents = {name: MemoryBytes(bytes(raw_data(array))) for name, array in arrays.items()}
    locate_in_files = parsed.locate

    def locate(tensor: TensorProto, needed: int) -> Extent | None:
        content = contents.get(text(tensor.name))
        if content is None or tensor.data_location != tensor.EXTERNAL:
            return locate_in_files(tensor, needed)
        return Extent(content, 0, content.size)

    return replace(parsed, locate=locate)


def _require_fit(name: str, tensor: TensorProto, array: Array) -> None:
    with blame(f"initializer {name!r}"):
        dtype = dtypes.from_code(tensor.data_type)
    if dtype == dtypes.STRING:
        raise Fail(f"initializer {name!r} holds strings, which cannot be external data")
    if (dtype, tuple(tensor.dims)) != (array.dtype, array.shape):
        raise Fail(f"initializer {name!r} is {dtype}{list(tensor.dims)}, got {describe(array)}")
