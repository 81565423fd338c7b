"""Print results on stdout and notices on stderr. Names from a model are never markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flowrt.display.names import printable

_PIPED_WIDTH = 200


def say(*lines: str) -> None:
    print("\n".join(map(printable, lines)))


def notice(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose heading starts with `>` is aligned right."""
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for column in columns:
        right = column.startswith(">")
        table.add_column(
            column.removeprefix(">"), justify="right" if right else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(table)
