"""What the readers and the writers of data sets share."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from filelock import FileLock, Timeout

from flowrt.errors import Fail, InvalidArgument
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.interrupts import import_whole

BLOCK_BYTES = 4 * 2**20
"""About how much of an array is read or written at once."""
BAD_ROWS = "bad_rows"
"""Their name among a job's counts."""


def require(module: str, data_format: str) -> ModuleType:
    try:
        return import_whole(module)
    except ModuleNotFoundError as error:
        remedy = "run `pip install 'flowrt[data]'`" if module != "pandas" else "install it"
        raise Fail(f"{data_format} needs {module}: {remedy}") from error


def require_arrow(data_format: str = "A table") -> ModuleType:
    """`tables.arrow`, which cannot be imported without pyarrow."""
    require("pyarrow", data_format)
    return import_whole("flowrt.datasets.tables.arrow")


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


Progress = Callable[[int, int], object]
"""Gets the number of saved rows, starting with those of earlier runs, and the number of all."""


@dataclass(frozen=True)
class Summary:
    rows: int
    resumed_rows: int
    """Those that earlier runs had finished."""
    bad_rows: int
    written: list[str]
    counts: dict[str, int]
    """The sums of what the function counted, such as texts that it cut short."""

    @staticmethod
    def of(rows: int, resumed: int, counts: Mapping[str, int], written: list[str]) -> "Summary":
        own = {name: count for name, count in counts.items() if name != BAD_ROWS}
        return Summary(rows, resumed, counts.get(BAD_ROWS, 0), written, own)


_SPECIAL = r"^\.|[/\\%\x00-\x1f]"
if os.name == "nt":  # It also forbids these characters, and the names of its devices.
    _SPECIAL += r'|[<>:"|?*]|[. ]$|^(?i:(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))).'


def file_name(output: str) -> str:
    """An output's name as a file name, with characters that are special in paths as %XX."""
    return re.sub(_SPECIAL, lambda found: f"%{ord(found[0]):02X}", output)


def stored_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """A shape with its rows moved from the first axis to this one."""
    return (*shape[1 : axis + 1], shape[0], *shape[axis + 1 :])


def changed_form(
    name: str, dtype: DType, shape: tuple[int, ...], rows: Array
) -> InvalidArgument | None:
    """The error for rows that do not have this type and shape."""
    if (rows.dtype, rows.shape[1:]) == (dtype, shape):
        return None
    return InvalidArgument(
        f"the rows of output {name!r} were {dtype}{list(shape)} and are "
        f"now {rows.dtype}{list(rows.shape[1:])}; one array cannot hold both"
    )


def input_changed(name: str) -> Fail:
    return Fail(f"{name!r} changed while the job read it; run the job again")


def exists_error(name: str) -> InvalidArgument:
    return InvalidArgument(f"{name!r} exists; pass --overwrite to replace it")


@contextmanager
def locked(path: Path, destination: str) -> Iterator[None]:
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise Fail(f"another job is writing {destination!r}") from None
    try:
        with lock:
            yield
    finally:
        if os.name == "nt":  # The open lock kept a finished job from removing its folder.
            with suppress(OSError):
                path.unlink(missing_ok=True)
                path.parent.rmdir()
