"""Decide which columns of a table feed an input."""

import re
from collections.abc import Collection, Sequence

from flowrt.datasets.tables.layout import Layout
from flowrt.datasets.tables.tensors import PythonValues
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING
from flowrt_kernels.specs import Spec

_MOST_LISTED = 40


def find_column(name: str, columns: Collection[str], *, any_case: bool = True) -> str | None:
    """The column with this name, or else the only one that is spelled nearly so.

    skl2onnx calls the input for `sepal length (cm)` `sepal_length__cm_`.
    """
    if name in columns:
        return name
    fold = str.casefold if any_case else str
    alike = [c for c in columns if fold(name) in (fold(c.strip()), fold(_identifier(c)))]
    return alike[0] if len(alike) == 1 else None


def _identifier(column: str) -> str:
    return re.sub(r"^(?=\d)|\W", "_", column.strip())


def match_columns(
    layout: Layout, name: str, spec: Spec, selection: str, kept: Collection[str], is_alone: bool
) -> tuple[str, ...]:
    """`selection` is the user's choice, if any. `is_alone` says that no other input is fed here."""
    every = [*layout.columns, *layout.partitions]
    wanted = [selection] if selection in every else selection.split(",")
    if isinstance(spec, PythonValues):
        if len(wanted) > 1:
            raise InvalidArgument(f"input {name!r} takes one column, got {selection!r}")
        name = next((each for each in (name, *spec.aliases) if find_column(each, every)), name)
    if not selection:
        wanted = _unasked(layout, name, spec, kept) if is_alone else [name]
    columns = tuple(_required(layout, column, every, name) for column in wanted)
    spaced = [column for column in columns if column.startswith(" ") and column != selection]
    if spaced and _is_csv(layout) and (spec.dtype == STRING or isinstance(spec, PythonValues)):
        raise InvalidArgument(
            f"{layout.file.name!r} has a space after the separator, as in column {spaced[0]!r}, "
            "and the model would get it as part of the text; remove these spaces"
        )
    return columns


def _unasked(layout: Layout, name: str, spec: Spec, kept: Collection[str]) -> list[str]:
    """The columns for a table's only input: its own, or else all that are not kept."""
    # Case counts here, since an input `X` may well take the columns x, y and z.
    if found := find_column(name, layout.columns, any_case=False):
        return [found]
    data = [column for column in layout.columns if column not in layout.index]
    if len(data) > 1:
        aside = {find_column(column, data) for column in kept}
        data = [column for column in data if column not in aside]
    width = spec.shape[1] if spec.shape and len(spec.shape) == 2 else None
    if len(data) in (1, width):
        return [name] if _looks_misread(layout, data) else data
    if isinstance(width, int) and width > 1 and not find_column(name, layout.columns):
        advice = (
            f"Input {name!r} takes {width} values a row, and {len(data)} columns are not kept. "
            f"Set others aside with --keep, or choose with {name}=FILE:COLUMN,COLUMN,..."
        )
        raise no_column(layout, name, advice)
    return [name]


def _is_csv(layout: Layout) -> bool:
    return bool(layout.positions) and not layout.types


def _looks_misread(layout: Layout, columns: Sequence[str]) -> bool:
    """Whether a CSV's names are numbers, a line of plain text, or a line with another separator.

    Taking such columns without being asked would lose a row, or feed the wrong text.
    """
    if not _is_csv(layout):
        return False
    is_plain_text = ".txt" in layout.file.suffixes[-2:]
    if len(layout.columns) == 1 and (is_plain_text or re.search(r"[,;|\t]", columns[0])):
        return True
    is_counting = list(columns) == [str(number) for number in range(len(columns))]
    return not is_counting and all(re.fullmatch(r" *[-+]?[\d.][\d.eE+-]* *", c) for c in columns)


def _required(layout: Layout, column: str, every: Collection[str], name: str) -> str:
    if (found := find_column(column, every)) is None:
        raise no_column(layout, column, f"Choose with {name}=FILE:COLUMN")
    return found


def no_column(layout: Layout, column: str, advice: str = "") -> InvalidArgument:
    if not layout.columns:
        cause = f". {layout.advice}" if layout.rows and layout.advice else ": it is empty"
        return InvalidArgument(f"{layout.file.name!r} has no columns{cause}")
    names = [repr(name[:100]) for name in (*layout.columns, *layout.partitions)]
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED:] = [f"and {len(names) - _MOST_LISTED:,} more"]
    missing = f"{layout.file.name!r} has no column {column!r}; it has {', '.join(names)}"
    return InvalidArgument(". ".join(filter(None, [missing, layout.advice, advice])))
