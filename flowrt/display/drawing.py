"""Boxes, lines and text at given places, written as SVG or, through Graphviz, as PNG and PDF."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from flowrt.display import layout
from flowrt.display.names import printable
from flowrt.errors import InvalidArgument

FORMATS = ("svg", "png", "pdf")
CHARACTER_WIDTH = 0.63
"""Of the monospaced font, as a share of its size."""
_POINTS_AN_INCH = 72

Point = tuple[float, float]


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    stroke: str = "#ffffff"
    thickness: float = 0.6
    tooltip: str = ""
    data: Mapping[str, str] = {}


class Line(NamedTuple):
    points: Sequence[Point]
    color: str
    thickness: float


class Text(NamedTuple):
    """Placed by the middle of its left edge."""

    x: float
    y: float
    text: str
    size: float


@dataclass
class Scene:
    """In points, from the upper left corner."""

    width: float
    height: float
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)


def save(scene: Scene, path: str | os.PathLike[str]) -> None:
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in FORMATS:
        raise InvalidArgument(f"cannot draw to {str(path)!r}: use .{', .'.join(FORMATS)}")
    content = to_svg(scene).encode() if file_format == "svg" else _render(scene, file_format)
    Path(path).write_bytes(content)


def to_svg(scene: Scene) -> str:
    size = {"width": f"{scene.width:.0f}", "height": f"{scene.height:.0f}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= {"viewBox": f"0 0 {size['width']} {size['height']}", "font-family": "monospace"}
    SubElement(svg, "rect", size, fill="#ffffff")
    for box in scene.boxes:
        place = {name: f"{getattr(box, name):.2f}" for name in ("x", "y", "width", "height")}
        rect = SubElement(svg, "rect", place | _stroke(box.stroke, box.thickness), fill=box.fill)
        rect.attrib |= {f"data-{key}": printable(value) for key, value in box.data.items()}
        if box.tooltip:
            SubElement(rect, "title").text = "\n".join(map(printable, box.tooltip.split("\n")))
    over = SubElement(svg, "g", {"pointer-events": "none"})
    for line in scene.lines:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in line.points)
        SubElement(
            over, "polyline", _stroke(line.color, line.thickness), points=points, fill="none"
        )
    for text in scene.texts:
        place = {"x": f"{text.x:.1f}", "y": f"{text.y + text.size / 3:.1f}"}
        place |= {"font-size": f"{text.size:g}", "fill": "#1f2933"}
        SubElement(over, "text", place).text = printable(text.text)
    return tostring(svg, encoding="unicode")


def _stroke(color: str, thickness: float) -> dict[str, str]:
    return {"stroke": color, "stroke-width": f"{thickness:.2g}"}


def _render(scene: Scene, file_format: str) -> bytes:
    """Everything is a node at a pinned place, since Graphviz paints nodes in their order."""
    import graphviz

    dot = graphviz.Graph(graph_attr={"layout": "nop2", "dpi": "144", "pad": "0"})
    dot.attr("node", shape="box", fixedsize="true", style="filled", label="", fontname="Courier")

    def add(box: Box, label: str | None = None, **style: str) -> None:
        centre = f"{box.x + box.width / 2:.2f},{scene.height - box.y - box.height / 2:.2f}"
        width, height = (f"{side / _POINTS_AN_INCH:.4f}" for side in (box.width, box.height))
        style |= {"fillcolor": box.fill, "color": box.stroke, "penwidth": str(box.thickness)}
        dot.node(str(len(dot.body)), label, pos=centre, width=width, height=height, **style)

    for box in [Box(0, 0, scene.width, scene.height, "#ffffff"), *scene.boxes]:
        add(box)
    for line in scene.lines:
        for leg in pairwise(line.points):
            add(_leg_as_box(line, *leg))
    for x, y, text, size in scene.texts:
        label = graphviz.nohtml(graphviz.escape(printable(text)).replace("&", "&amp;") + r"\l")
        area = Box(x, y - size, scene.width - x, 2 * size, "none", "none")
        add(area, label, fontsize=str(size), margin="0")
    return layout.render(dot.source, file_format)


def _leg_as_box(line: Line, start: Point, end: Point) -> Box:
    """Legs are horizontal or vertical."""
    x, y = (min(ends) - line.thickness / 2 for ends in zip(start, end, strict=True))
    width, height = (abs(a - b) + line.thickness for a, b in zip(start, end, strict=True))
    return Box(x, y, width, height, line.color, "none", 0)
