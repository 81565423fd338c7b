"""Parses .kgraph and .paint files, independently of the solver so as to catch its parsing bugs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from flowrt.backends.wse.checker.formulas import SIGNATURES
from flowrt.errors import InvalidArgument, InvalidGraph, NoSuchFile

_MAX_CHARACTERS = 1 << 20
_SETTINGS = ("width", "height", "memlimit", "wdeltat", "wlength", "wadapter")
_NUMBER = r"-?[0-9]{1,18}"
_DECIMAL = r"\+?([0-9]{1,18}\.?[0-9]{0,18}|\.[0-9]{1,18})([eE][-+]?[0-9]{1,2})?"
_NODE = r"(\w+)\s*\[\s*([0-9]{1,9})\s*\]"


@dataclass
class Graph:
    """`kernels` gives each name's operator and sizes."""

    settings: dict[str, Fraction] = field(default_factory=dict)
    kernels: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class PaintKernel:
    """A kernel as a .paint file defines it. `places` holds each x, y and angle that it is given."""

    name: str
    op: str
    arguments: list[int]
    places: list[tuple[int, int, int]] = field(default_factory=list)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except FileNotFoundError:
        raise NoSuchFile(f"{path}: no such file") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path}: expected UTF-8 text") from None
    if len(text) > _MAX_CHARACTERS:
        raise InvalidArgument(f"{path}: longer than the limit of {_MAX_CHARACTERS:,} characters")
    return text


def read_graph(path: Path) -> Graph:
    text = read_text(path)
    graph = Graph({key: _setting(path, text, key) for key in _SETTINGS})
    names: dict[int, str | None] = {}
    links = []
    for where, line in _statements(text, str(path)):
        if link := re.match(rf"{_NODE}:\w+\s*->\s*{_NODE}:\w+", line):
            links.append((where, int(link[2]), int(link[4])))
        elif not (node := re.match(_NODE, line)) or int(node[2]) in names:
            raise InvalidGraph(f"{where}: expected a new node or an edge, got {line[:60]!r}")
        elif node[1] in ("input", "output"):
            names[int(node[2])] = None
        else:
            name = [f"k{int(node[2])}", *re.findall(r"\bname='?(\w+)", line)][-1]
            if name in graph.kernels:
                raise InvalidGraph(f"{where}: the name {name} is taken")
            names[int(node[2])], graph.kernels[name] = name, (node[1], _sizes(where, node[1], line))
    for where, start, end in links:
        if start not in names or end not in names:
            raise InvalidGraph(f"{where}: an end of this edge is not defined")
        if (source := names[start]) and (target := names[end]):
            graph.edges.append((source, target))
    return graph


def read_paint(text: str, origin: str) -> list[PaintKernel]:
    kernels: dict[str, PaintKernel] = {}
    for where, line in _statements(text, origin):
        if re.fullmatch(r'include\s+"[^"]*"|\w+\s*=\s*union\s*\([\w\s]*\)', line):
            continue
        call = re.fullmatch(r"(\w+)\s*([=:])\s*(\w+)\s*\(([^()]*)\)", line)
        if not call:
            raise InvalidArgument(
                f"{where}: expected NAME = KERNEL(...) or NAME : place(...), got {line[:60]!r}"
            )
        variable, sign, function, inside = call.groups()
        if sign == "=":
            if variable in kernels:
                raise InvalidArgument(f"{where}: {variable} is defined twice")
            kernels[variable] = PaintKernel(variable, function, _arguments(where, function, inside))
        elif variable not in kernels:
            raise InvalidArgument(f"{where}: {variable} is used before it is defined")
        else:
            _apply(where, kernels[variable], function, inside.strip())
    return list(kernels.values())


def _statements(text: str, origin: str) -> Iterator[tuple[str, str]]:
    """Each line that has more than comments, and where it is."""
    commented = False
    for number, line in enumerate(text.split("\n"), 1):
        kept = []
        for piece in re.split(r"(\(\*|\*\))", line):
            if piece == ("*)" if commented else "(*"):
                commented = not commented
            elif not commented:
                kept.append(piece)
        if statement := "".join(kept).strip():
            yield f"{origin}, line {number}", statement
    if commented:
        raise InvalidArgument(f"{origin}: a comment is never closed with *)")


def _setting(path: Path, text: str, key: str) -> Fraction:
    found = re.findall(rf"(?:^|\(\*)[ \t]*{key}[ \t]*=[ \t]*([^\s*]*)", text, re.MULTILINE)
    if len(found) != 1 or not re.fullmatch(_DECIMAL, found[0]):
        raise InvalidGraph(f"{path}: {key} must be set once, to a number that is not negative")
    return Fraction(found[0])


def _sizes(where: str, op: str, line: str) -> list[int]:
    if op not in SIGNATURES:
        raise InvalidGraph(f"{where}: unknown kernel {op!r}")
    given = dict(re.findall(rf"\b(\w)=({_NUMBER})(?!\S)", line))
    fields, _ = SIGNATURES[op]
    if bad := [key for key in fields if int(given.get(key, 0)) < 1]:
        raise InvalidGraph(f"{where}: {op} needs a positive whole number for {', '.join(bad)}")
    return [int(given[key]) for key in fields]


def _arguments(where: str, op: str, inside: str) -> list[int]:
    if op not in SIGNATURES:
        raise InvalidArgument(f"{where}: unknown kernel {op!r}")
    fields, convolutions = SIGNATURES[op]
    count, words = len(fields) + 2 + 2 * convolutions, inside.split()
    if len(words) != count or not all(re.fullmatch(_NUMBER, n) and int(n) > 0 for n in words):
        raise InvalidArgument(
            f"{where}: {op} takes {count} positive whole numbers, got {inside.strip()[:80]!r}"
        )
    return [int(word) for word in words]


def _apply(where: str, kernel: PaintKernel, function: str, inside: str) -> None:
    name = re.fullmatch(r"'(\w+)'?", inside)
    position = re.fullmatch(rf"({_NUMBER})\s+({_NUMBER})\s+R(0|90|180|270)", inside)
    if function == "name" and name:
        kernel.name = name[1]
    elif function == "place" and position:
        kernel.places.append((int(position[1]), int(position[2]), int(position[3])))
    else:
        raise InvalidArgument(
            f"{where}: expected name('NAME) or place(X Y ANGLE), with an angle of R0, R90, R180 "
            f"or R270, got {f'{function}({inside})'[:60]!r}"
        )
