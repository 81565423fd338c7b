"""The bodies of the Open Inference Protocol's `infer`: JSON, and then any binary tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from flowrt.errors import InvalidArgument
from flowrt.serve import tensors
from flowrt.serve.bodies import Body, parse
from flowrt.serve.failures import listed, quoted
from flowrt.serve.models.base import ServedModel
from flowrt.serve.models.values import dump_json, to_tensor, with_base64
from flowrt.serve.tensors import DATATYPES, DTYPES, TensorInfo
from flowrt_kernels.dtypes import STRING, Array

JSON_LENGTH = "Inference-Header-Content-Length"
MOST_AXES = 32

# Ignoring one of these would give the client something other than what it asked for.
_UNSUPPORTED = ("classification", "sequence_id", "shared_memory_region")

_Parameters = dict[str, Any] | None


class _Input(Body):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0)]] = Field(max_length=MOST_AXES)
    data: Any = None
    parameters: _Parameters = None


class _Output(Body):
    name: str
    parameters: _Parameters = None


class _Request(Body):
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: Annotated[list[_Output], Field(fail_fast=True)] | None = None
    id: str | None = None
    parameters: _Parameters = None


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    inputs: Mapping[str, Array]
    parameters: Mapping[str, Any]
    outputs: Mapping[str, bool]
    """The outputs asked for, if any, and whether each is wanted as binary."""
    binary: bool
    """The same for all outputs, when none is named."""


def read_request(model: ServedModel, body: bytes, json_length: int | None) -> InferRequest:
    if json_length is None:
        json_length = len(body)
    if json_length > len(body):
        raise InvalidArgument(f"{JSON_LENGTH} is {json_length:,}, but the body has {len(body):,}")
    request = parse(_Request, body[:json_length])
    parameters = _supported(request.parameters)
    binary = _flag(parameters, "binary_data_output", False)
    outputs = {}
    for output in request.outputs or ():
        if model.outputs and output.name not in model.outputs:
            raise _no_output(output.name, model.outputs)
        outputs[output.name] = _flag(_supported(output.parameters), "binary_data", binary)
    inputs = _read_inputs(model, request.inputs, memoryview(body)[json_length:])
    return InferRequest(request.id, inputs, parameters, outputs, binary)


def _read_inputs(model: ServedModel, given: list[_Input], raw: memoryview) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    room = model.limits.tensor_bytes
    for each in given:
        if each.name not in model.inputs:
            known = f"the model's inputs are {listed(model.inputs)}"
            raise InvalidArgument(f"no input is named {quoted(each.name)}; {known}")
        try:
            if each.name in inputs:
                raise InvalidArgument("it is given twice")
            _check_type(each.datatype, model.inputs[each.name])
            room -= tensors.weight(DTYPES[each.datatype], each.shape)
            if room < 0:
                limit = f"the limit of {model.limits.tensor_bytes:,} bytes"
                raise InvalidArgument(f"shape {quoted(each.shape)} takes the tensors past {limit}")
            inputs[each.name], raw = _read_tensor(each, raw)
        except InvalidArgument as error:
            raise InvalidArgument(f"input {each.name!r}: {error}") from None
    if raw:
        raise InvalidArgument(f"the body's last {len(raw):,} bytes belong to no input")
    return inputs


def _check_type(datatype: str, info: TensorInfo) -> None:
    if datatype not in DTYPES:
        raise InvalidArgument(f"no datatype is {quoted(datatype)}; they are {', '.join(DTYPES)}")
    if info.dtype is not None and not info.any_type and datatype != info.datatype:
        raise InvalidArgument(f"its datatype must be {info.datatype}, got {datatype}")


def _read_tensor(given: _Input, raw: memoryview) -> tuple[Array, memoryview]:
    """The tensor, and the bytes that are left for later ones."""
    dtype, shape = DTYPES[given.datatype], tuple(given.shape)
    size = _supported(given.parameters).get("binary_data_size")
    if size is None:
        if not isinstance(given.data, list):
            raise InvalidArgument("it needs a list as `data`, or the parameter binary_data_size")
        return tensors.from_values(given.data, dtype, shape), raw
    if given.data:
        raise InvalidArgument("it has both `data` and binary_data_size")
    if type(size) is not int or not 0 <= size <= len(raw):
        raise InvalidArgument(
            f"its binary_data_size is {quoted(size)}, but {len(raw):,} bytes are left after the "
            f"JSON, whose length {JSON_LENGTH} gives"
        )
    return tensors.from_bytes(raw[:size], dtype, shape), raw[size:]


def _supported(parameters: _Parameters) -> dict[str, Any]:
    if name := next(filter((parameters or {}).get, _UNSUPPORTED), None):
        raise InvalidArgument(f"the parameter {name!r} is not supported")
    return parameters or {}


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := parameters.get(name, default), bool):
        raise InvalidArgument(f"the parameter {name!r} must be true or false, got {quoted(value)}")
    return value


def _no_output(name: str, known: Mapping[str, Any]) -> InvalidArgument:
    return InvalidArgument(
        f"no output is named {quoted(name)}; the model's outputs are {listed(known)}"
    )


def write_reply(
    model: ServedModel, request: InferRequest, values: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    outputs, raw, room = [], [], model.limits.tensor_bytes
    for name, binary in (request.outputs or dict.fromkeys(values, request.binary)).items():
        if name not in values:
            raise _no_output(name, values)
        if values[name] is None:  # An optional output without a value.
            continue
        tensor = to_tensor(values[name])
        if (room := room - tensor.nbytes) < 0:
            limit = f"the limit of {model.limits.tensor_bytes:,} bytes"
            shape = list(tensor.shape)
            raise InvalidArgument(f"output {name!r} of shape {shape} takes the reply past {limit}")
        output = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if binary:
            raw.append(tensors.to_bytes(tensor))
            outputs.append(output | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            data = tensors.to_values(tensor)
            outputs.append(output | {"data": with_base64(data) if tensor.dtype == STRING else data})
    named = {"model_name": model.name, "model_version": model.version}
    text = dump_json(
        named | ({} if request.id is None else {"id": request.id}) | {"outputs": outputs}
    )
    return b"".join([text, *raw]), len(text) if raw else None
