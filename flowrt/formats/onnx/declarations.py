"""Read the types, sizes and names that a model declares. A bad one raises ValueError."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from onnx import TensorShapeProto, TypeProto

from flowrt.errors import InvalidGraph
from flowrt.formats.limits import MAX_ELEMENTS, MAX_TYPE_DEPTH
from flowrt_kernels import dtypes, sizes
from flowrt_kernels.sizes import Dim, Shape, Size
from flowrt_kernels.specs import MAX_RANK, Spec

_NAME_SHOWN = 200


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Turn a ValueError into an InvalidGraph that names its place in the model."""
    try:
        yield
    except ValueError as error:
        raise InvalidGraph(f"{place}: {error}") from error


def text(field: str | bytes) -> str:
    """A string field. Protobuf hands over bytes when one is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def printable(field: str | bytes) -> str:
    """A model's text for a message: short, and with nothing that a terminal would act on."""
    return repr(text(field)[:_NAME_SHOWN])[1:-1]


def domain_name(field: str) -> str:
    return "" if field == "ai.onnx" else text(field)


def read_type(
    declared: TypeProto, *, shapes: bool = True, names: bool = True, depth: int = 0
) -> Spec:
    """Sizes inside a container lose their names: in `seq(float[N])`, each element has its own N."""
    if depth > MAX_TYPE_DEPTH:
        raise ValueError(f"its type nests past the limit of {MAX_TYPE_DEPTH}")
    match declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(declared, field)
            dtype = dtypes.from_code(tensor.elem_type) if tensor.elem_type else None
            shaped = shapes and tensor.HasField("shape")
            return Spec(
                dtype, _read_shape(tensor.shape.dim, names and not depth) if shaped else None
            )
        case "sequence_type":
            element = read_type(declared.sequence_type.elem_type, shapes=shapes, depth=depth + 1)
            return Spec(kind="sequence", element=element)
        case "optional_type":
            element = read_type(declared.optional_type.elem_type, shapes=shapes, depth=depth + 1)
            return Spec(kind="optional", element=element)
        case "map_type":
            element = read_type(declared.map_type.value_type, shapes=shapes, depth=depth + 1)
            key = dtypes.from_code(declared.map_type.key_type)
            return Spec(kind="map", element=element, key=key)
    return Spec()


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank is {len(shape)}, and the limit is {MAX_RANK}")
    fixed = [dim for dim in shape if not isinstance(dim, Size)]
    if any(dim < 0 for dim in fixed):
        raise ValueError(f"its shape {list(shape)} has a negative size")
    if math.prod(filter(None, fixed)) > MAX_ELEMENTS:
        raise ValueError(f"its shape {list(shape)} is past the limit of {MAX_ELEMENTS:,} elements")


def _read_shape(dims: Iterable[TensorShapeProto.Dimension], names: bool) -> Shape:
    shape = tuple(_read_dim(dim, names) for dim in dims)
    check_shape(shape)
    return shape


def _read_dim(dim: TensorShapeProto.Dimension, names: bool) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    if names and dim.dim_param:
        return sizes.symbol(text(dim.dim_param), least=1)
    return sizes.unknown()
