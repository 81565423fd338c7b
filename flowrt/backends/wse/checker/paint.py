"""Validates and scores an answer to the ISPD 2020 contest."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flowrt.backends.wse.checker.faults import IllegalPlacement
from flowrt.backends.wse.checker.files import Graph, PaintKernel, read_graph, read_paint, read_text
from flowrt.backends.wse.checker.formulas import Metrics, metrics
from flowrt.backends.wse.checker.geometry import Rectangle, rectangle_faults


@dataclass(frozen=True)
class Score:
    """`time` and `memory` are the greatest of any kernel. A lower `total` is better."""

    kernels: int
    time: float
    memory: float
    wire_length: float
    adapters: int
    total: float

    def lines(self) -> list[str]:
        return [
            f"A legal placement of {self.kernels} kernels, scored by flowrt's checker",
            f"  time         {_figure(self.time)}",
            f"  memory       {_figure(self.memory)}",
            f"  wire length  {_figure(self.wire_length)}",
            f"  adapters     {self.adapters} (the contest's definition is unverified)",
            f"  score        {_figure(self.total)}",
        ]


def check_paint(graph: Path, paint: Path | str) -> Score:
    """Score a .paint file, or its text. Raises IllegalPlacement with every rule that it breaks."""
    problem = read_graph(graph)
    if isinstance(paint, Path):
        painted = read_paint(read_text(paint), str(paint))
    else:
        painted = read_paint(paint, "the placement")
    for kernel in painted:
        if kernel.name not in problem.kernels:
            # Contestants wrote k1 as k01.
            kernel.name = re.sub(r"(?<=\D)0+(?=\d+$)", "", kernel.name)

    placed = [kernel for kernel in painted if kernel.places]
    measured = {kernel.name: metrics(kernel.op, kernel.arguments) for kernel in placed}
    rectangles = {kernel.name: _rectangle(kernel, measured[kernel.name]) for kernel in placed}
    width, height, memory = (problem.settings[key] for key in ("width", "height", "memlimit"))
    fabric = Rectangle("fabric", 0, 0, int(width), int(height), memory)
    faults = [*_kernel_faults(problem, painted), *rectangle_faults([*rectangles.values()], fabric)]
    if faults:
        raise IllegalPlacement(faults)
    return _score(problem, measured, rectangles)


def _kernel_faults(graph: Graph, painted: list[PaintKernel]) -> Iterator[str]:
    """Each kernel of the graph is placed once, with the sizes that the graph gives it."""
    places: Counter[str] = Counter()
    for kernel in painted:
        places[kernel.name] += len(kernel.places)
        if kernel.name not in graph.kernels:
            yield f"{kernel.name} is not in the graph"
            continue
        op, sizes = graph.kernels[kernel.name]
        if (kernel.op, kernel.arguments[: len(sizes)]) != (op, sizes):
            yield f"{kernel.name} must begin {op}( {' '.join(map(str, sizes))}, as in the graph"
    for name in graph.kernels:
        if places[name] != 1:
            yield f"{name} is placed {places[name]} times" if places[name] else f"{name} is missing"


def _rectangle(kernel: PaintKernel, measured: Metrics) -> Rectangle:
    x, y, angle = kernel.places[0]
    if angle in (90, 270):
        return Rectangle(kernel.name, x, y, measured.height, measured.width, measured.memory)
    return Rectangle(kernel.name, x, y, measured.width, measured.height, measured.memory)


def _score(graph: Graph, measured: dict[str, Metrics], rectangles: dict[str, Rectangle]) -> Score:
    time = max((kernel.time for kernel in measured.values()), default=0)
    memory = max((kernel.memory for kernel in measured.values()), default=0)
    length = sum(rectangles[a].distance_to(rectangles[b]) for a, b in graph.edges)
    adapters = sum(
        out != into
        for a, b in graph.edges
        for out, into in zip(measured[a].exit, measured[b].entry, strict=True)
    )
    weight = graph.settings
    total = weight["wdeltat"] * time + weight["wlength"] * length + weight["wadapter"] * adapters
    return Score(len(measured), float(time), float(memory), float(length), adapters, float(total))


def _figure(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".")
