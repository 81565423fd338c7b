"""Names that differ between `.webnn` files and the builder, by more than camelCase."""

import re
from collections.abc import Iterable

from flowrt.formats.webnn.operation import OPERATIONS, Operation, camel_case

PAD_KEYS = ("beginningPadding", "endingPadding")
"""A file splits the `padding` of `pad` in two."""

NUMBERED_OPERAND = re.compile(r"operand_\d+")

BY_FILE_NAME = {operation.file_name: operation for operation in OPERATIONS.values()}

_KEYS = {"pads": "padding", "data_type": "to"}
_OLDER_KEYS = {"dataType": "to", "roundingType": "outputShapeRounding"}


def key_of(parameter: str) -> str:
    return _KEYS.get(parameter, camel_case(parameter))


def parameter_for(operation: Operation, key: str) -> str | None:
    wanted = _OLDER_KEYS.get(key, key)
    return next((name for name in operation.parameters if key_of(name) == wanted), None)


def sanitized(name: str) -> str:
    """The name as rustnn's loader sees it."""
    return name.replace("::", "__").replace(".", "_")


def load_order(inputs: Iterable[str], constants: Iterable[str]) -> list[str]:
    """How rustnn numbers operands. The nodes' results follow, in the order of the file."""
    return sorted(inputs, key=sanitized) + sorted(constants, key=sanitized)
