"""A request's data as a pipeline's columns. Bytes are content, and no text is ever a path."""

import base64
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

from flowrt.errors import InvalidArgument
from flowrt.pipelines import Pipeline
from flowrt.pipelines.columns import Columns, as_columns, row_count
from flowrt.serve.limits import Limits
from flowrt_kernels.dtypes import STRING, Array

IMAGE = "image"
# Clients of Triton, KServe and MLServer put these beside a request's own parameters.
_PROTOCOL_PARAMETERS = {
    "binary_data_output",
    "content_type",
    "headers",
    "priority",
    "sequence_end",
    "sequence_id",
    "sequence_start",
    "timeout",
}


def read_columns(pipeline: Pipeline, data: Mapping[str, Any], limits: Limits) -> Columns:
    columns = as_columns(data, pipeline._column_choices())
    if (rows := row_count(columns)) > limits.request_rows:
        limit = f"the limit of {limits.request_rows:,}"
        raise HTTPException(413, f"the request has {rows:,} rows, which is more than {limit}")
    # One value beside lists is repeated for each row, so the columns can outgrow their body.
    if characters(columns) > limits.body_bytes:
        limit = f"the limit of {limits.body_bytes:,} characters"
        raise HTTPException(413, f"the texts of all rows together are longer than {limit}")
    return {
        name: [_item(name, item) for item in column] if isinstance(column, list) else column
        for name, column in columns.items()
    }


def read_settings(pipeline: Pipeline, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Unknown names stay, so that the pipeline refuses them."""
    ignored = _PROTOCOL_PARAMETERS - pipeline._setting_names
    return {name: value for name, value in parameters.items() if name not in ignored}


def characters(columns: Columns) -> int:
    return sum(len(item) for column in columns.values() for item in column if isinstance(item, str))


def _item(name: str, item: Any) -> Any:
    if isinstance(item, dict) and item.keys() == {"b64"}:
        return _decoded(name, item["b64"])
    if name != IMAGE or isinstance(item, bytes) or _is_numbers(item):
        return item
    is_url = isinstance(item, str) and item.startswith("data:")
    return _decoded(name, item.partition(";base64,")[2] if is_url else item)


def _is_numbers(item: Any) -> bool:
    """Many models call their tensor of pixels `image` too."""
    if not isinstance(item, list):
        return False
    return set(map(type, item)) <= {int, float} or all(map(_is_numbers, item))


def _decoded(name: str, text: Any) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        pass
    raise InvalidArgument(
        f"{name!r} takes a file's bytes as base64, or a data: URL; the server opens no path or URL"
    )


def tensor_column(name: str, tensor: Array) -> Any:
    """Clients of Triton send a text a row as [rows] or as [rows, 1]."""
    if tensor.dtype != STRING:
        return tensor
    if tensor.shape[1:] not in ((), (1,)):
        raise InvalidArgument(f"input {name!r} must have shape [rows], got {list(tensor.shape)}")
    items = tensor.reshape(-1).tolist()
    try:
        return [i.decode() if isinstance(i, bytes) and name != IMAGE else i for i in items]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"input {name!r} holds bytes that are not UTF-8: {error}") from None
