"""What the readers and the writers of data sets share."""

from types import ModuleType

from flowrt.errors import Fail
from flowrt_kernels.interrupts import import_whole

BLOCK_BYTES = 4 * 2**20
"""About how much of an array is read or written at once."""


def require(module: str, data_format: str) -> ModuleType:
    try:
        return import_whole(module)
    except ModuleNotFoundError as error:
        raise Fail(f"{data_format} needs {module}: install it, or flowrt's `data` extra") from error


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))
