"""Reads the contest's .kgraph files: settings in a comment, then nodes and edges, one a line."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from flowrt.backends.wse.contest.kernels import Kernel
from flowrt.errors import InvalidGraph, NoSuchFile

MAX_BYTES = 1 << 20
MAX_SIDE = 2_048
MAX_KERNELS = 1_000
MAX_SIZE = 1 << 16

_COMMENT = re.compile(r"\(\*(.*?)(\*\)|\Z)", re.DOTALL)
_SETTING = re.compile(r"(\w+)\s*=\s*(.*)")
_END = r"(\w+)\s*\[\s*([0-9]{1,9})\s*\]"
_NODE = re.compile(rf"{_END}((?:\s+\w+=(?:'[^']*'|\[[^\]]*\]|[^\s'\[]+))*)")
_FIELD = re.compile(r"(\w+)=('[^']*'|\[[^\]]*\]|\S+)")
_EDGE = re.compile(rf"{_END}:\w+\s*->\s*{_END}:\w+\s*(?:,.*)?")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SIZES = {"conv": "HWCKRSTU", "dblock": "hwf", "cblock": "hwf"}
_PORTS = ("input", "output")
_WHOLE_SETTINGS = {"width": MAX_SIDE, "height": MAX_SIDE, "memlimit": 1 << 40}
_WEIGHTS = ("wdeltat", "wlength", "wadapter")


@dataclass(frozen=True)
class KernelGraph:
    """Kernels by name. Inputs, outputs and their edges take no cores, and are left out."""

    width: int
    height: int
    memory: int
    weights: tuple[float, ...]
    kernels: dict[str, Kernel]
    edges: list[tuple[str, str]]


def read_kgraph(path: Path) -> KernelGraph:
    reader = _Reader()
    try:
        reader.read(_text(path))
        return reader.graph()
    except _Fault as fault:
        where = f"{path}, line {reader.line}" if reader.line else path
        raise InvalidGraph(f"{where}: {fault}") from None


class _Fault(Exception):
    """A parse error. `read_kgraph` adds the file and the line."""


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise NoSuchFile(f"{path}: no such file") from None
    except UnicodeDecodeError:
        raise _Fault("a .kgraph file must be UTF-8 text") from None
    if len(text) > MAX_BYTES:
        raise _Fault(f"a .kgraph file may have at most {MAX_BYTES:,} characters")
    return text


@dataclass
class _Reader:
    line: int = 0
    settings: dict[str, float] = field(default_factory=dict)
    ops: dict[int, str] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)

    def read(self, text: str) -> None:
        self.line = 1
        lines = [line.strip() for line in _COMMENT.sub(self._comment, text).split("\n")]
        edges = {}
        for self.line, line in enumerate(lines, 1):
            if edge := _EDGE.fullmatch(line):
                edges[self.line] = edge
            elif node := _NODE.fullmatch(line):
                self._node(node[1], int(node[2]), _fields(node[3]))
            elif line:
                raise _Fault(
                    "expected a node such as conv[1] H=7 ... or an edge such as "
                    f"conv[1]:y -> conv[2]:x, got {line[:60]!r}"
                )
        for self.line, edge in edges.items():
            source, target = self._end(edge[1], int(edge[2])), self._end(edge[3], int(edge[4]))
            if source and target:
                self.edges.append((source, target))
        self.line = 0

    def graph(self) -> KernelGraph:
        if missing := [key for key in (*_WHOLE_SETTINGS, *_WEIGHTS) if key not in self.settings]:
            raise _Fault(f"the opening (* ... *) comment does not set {', '.join(missing)}")
        if not self.kernels:
            raise _Fault("the graph has no conv, dblock or cblock to place")
        width, height, memory = (int(self.settings[key]) for key in _WHOLE_SETTINGS)
        weights = tuple(self.settings[key] for key in _WEIGHTS)
        return KernelGraph(width, height, memory, weights, self.kernels, self.edges)

    def _comment(self, comment: re.Match[str]) -> str:
        """Takes the settings from a comment, and returns its newlines to keep the line numbers."""
        first = comment.string.count("\n", 0, comment.start()) + 1
        self.line = first
        if not comment[2]:
            raise _Fault("this comment is never closed with *)")
        for self.line, line in enumerate(comment[1].split("\n"), first):
            if setting := _SETTING.fullmatch(line.strip()):
                self._setting(setting[1], setting[2])
        return "\n" * (self.line - first)

    def _setting(self, key: str, text: str) -> None:
        if key in self.settings:
            raise _Fault(f"{key} is set twice")
        if key in _WHOLE_SETTINGS:
            self.settings[key] = _whole(key, text, _WHOLE_SETTINGS[key])
        elif key in _WEIGHTS:
            self.settings[key] = _weight(key, text)

    def _node(self, op: str, number: int, fields: dict[str, str]) -> None:
        if number in self.ops:
            raise _Fault(f"node {number} is defined twice")
        self.ops[number] = op
        if op in _PORTS:
            return
        if op not in _SIZES:
            raise _Fault(f"unknown kernel {op!r}: the contest has {', '.join(_SIZES)}")
        name = fields.get("name", f"k{number}").strip("'")
        if not _NAME.fullmatch(name):
            raise _Fault(f"a name must be letters, digits and underscores, got {name!r}")
        if name in self.kernels:
            raise _Fault(f"two kernels are named {name!r}")
        if len(self.kernels) == MAX_KERNELS:
            raise _Fault(f"a graph may have at most {MAX_KERNELS:,} kernels")
        self.names[number], self.kernels[name] = name, _kernel(op, fields)

    def _end(self, op: str, number: int) -> str | None:
        if self.ops.get(number) != op:
            raise _Fault(f"this edge names {op}[{number}], which is not defined")
        return self.names.get(number)


def _fields(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for key, value in _FIELD.findall(text):
        # The contest's own graphs name some nodes twice, and mean the second.
        if key in fields and key != "name":
            raise _Fault(f"{key} is given twice")
        fields[key] = value
    return fields


def _kernel(op: str, fields: dict[str, str]) -> Kernel:
    if missing := [key for key in _SIZES[op] if key not in fields]:
        raise _Fault(f"this {op} lacks {', '.join(f'{key}=' for key in missing)}")
    sizes = tuple(_whole(key, fields[key], MAX_SIZE) for key in _SIZES[op])
    if op != "conv" and sizes[-1] % 4:
        raise _Fault(f"f must be a multiple of 4, got {sizes[-1]}")
    return Kernel(op, sizes)


def _whole(key: str, text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or not 1 <= int(text) <= most:
        raise _Fault(f"{key} must be a whole number from 1 to {most:,}, got {text[:30]!r}")
    return int(text)


def _weight(key: str, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight <= 1e12:
        raise _Fault(f"{key} must be a number from 0 to 1e12, got {text[:30]!r}")
    return weight
