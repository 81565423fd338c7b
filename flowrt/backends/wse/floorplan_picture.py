"""Lay a floorplan's summary out as a picture: a panel for each epoch, with its routes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowrt.display.drawing import CHARACTER_WIDTH, Box, Line, Point, Scene, Text
from flowrt.display.units import format_bytes, format_seconds

Data = Mapping[str, Any]

_FILLS = {
    "MatMul": "#9ec5ea",
    "Conv": "#a8d8b0",
    "Attention": "#f5c68a",
    "Norm": "#a585d6",
    "Softmax": "#f2b3c6",
    "Pool": "#e8e08f",
    "Reduce": "#9fdcd8",
    "Elementwise": "#d3c4b4",
}
_FABRIC, _EDGE, _LIMIT = "#f1f3f5", "#adb5bd", "#d6282a"
# The white seam that tells neighbours of one kind apart.
_SEAM = 2.5
_ROUTE, _HOST_ROUTE = "#26344570", "#d9690ab0"
_FAINT = "28"
_MARK = 14
_WIDTH, _MARGIN, _ROW, _FONT, _SMALL_FONT = 840, 20, 18, 12, 9
_TALLEST_PANEL = 1100
_MOST_COLUMNS = 4


@dataclass(frozen=True)
class _Panel:
    """Where the shown cores lie on the page. The wafer's y runs up, and the page's down."""

    left: float
    bottom: float
    scale: float

    def point(self, x: float, y: float) -> Point:
        return self.left + x * self.scale, self.bottom - y * self.scale

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> Box:
        return Box(*self.point(x, y + height), width * self.scale, height * self.scale, fill)


def compose(summary: Data, headlines: Sequence[str]) -> Scene:
    scene = Scene(_WIDTH, _MARGIN)
    for line in headlines:
        _write(scene, line)
    _legend(scene, {place["kind"] for place in summary["placements"]})
    if not summary["epochs"]:
        return scene
    width, height = _shown_cores(summary)
    columns = min(math.ceil(math.sqrt(summary["epochs"])), _MOST_COLUMNS)
    pitch = (_WIDTH - _MARGIN) / columns
    scale = min((pitch - _MARGIN) / width, _TALLEST_PANEL / height)
    for epoch in range(summary["epochs"]):
        if epoch % columns == 0:
            scene.height += _ROW + height * scale + _MARGIN
        panel = _Panel(_MARGIN + epoch % columns * pitch, scene.height - _MARGIN, scale)
        fabric = panel.box(0, 0, width, height, _FABRIC)._replace(stroke=_EDGE)
        scene.boxes.append(fabric)
        title = _title(summary, epoch, width, height)
        scene.texts.append(Text(fabric.x, fabric.y - _ROW / 2, title, _SMALL_FONT + 1))
        _draw_kernels(scene, panel, summary, epoch)
        _draw_routes(scene, panel, summary, epoch, (width, height))
        _mark_limit(scene, panel, summary, epoch, fabric)
    return scene


def _write(scene: Scene, line: str) -> None:
    room = int((_WIDTH - 2 * _MARGIN) / (_FONT * CHARACTER_WIDTH))
    # SVG would close up the runs of spaces.
    shown = " ".join(line.split())
    for start in range(0, len(shown), room):
        scene.texts.append(Text(_MARGIN, scene.height, shown[start : start + room], _FONT))
        scene.height += _ROW


def _legend(scene: Scene, kinds: set[str]) -> None:
    keys = [(kind, Box(0, -5, 12, 10, fill)) for kind, fill in _FILLS.items() if kind in kinds]
    keys.append(("limit", Box(0, -5, 12, 10, "none", _LIMIT, 1.5)))
    keys.append(("route", Box(0, -1, 12, 2, _ROUTE, "none")))
    keys.append(("host I/O", Box(0, -1, 12, 2, _HOST_ROUTE, "none")))
    x, y = float(_MARGIN), scene.height + _ROW / 3
    for name, swatch in keys:
        scene.boxes.append(swatch._replace(x=x, y=y + swatch.y, data={"key": name}))
        scene.texts.append(Text(x + 16, y, name, _SMALL_FONT + 1))
        x += 28 + len(name) * (_SMALL_FONT + 1) * CHARACTER_WIDTH
    scene.height += 1.5 * _ROW


def _shown_cores(summary: Data) -> tuple[int, int]:
    """The whole fabric, or just its corner if the kernels would be lost in it."""
    width = max(place["x"] + place["width"] for place in summary["placements"])
    height = max(place["y"] + place["height"] for place in summary["placements"])
    if 4 * width * height > summary["cores"]:
        return summary["width"], summary["height"]
    return min(width + 2, summary["width"]), min(height + 2, summary["height"])


def _title(summary: Data, epoch: int, width: int, height: int) -> str:
    parts = [f"epoch {epoch + 1}"] if summary["epochs"] > 1 else []
    if width * height < summary["cores"]:
        parts.append(f"the lower left {width} x {height} cores")
    return ", ".join(parts)


def _places(summary: Data, epoch: int) -> list[Data]:
    return [place for place in summary["placements"] if place["epoch"] == epoch]


def _box(panel: _Panel, place: Data) -> Box:
    x, y, width, height = (place[key] for key in ("x", "y", "width", "height"))
    return panel.box(x, y, width, height, _FILLS[place["kind"]])


def _mark_limit(scene: Scene, panel: _Panel, summary: Data, epoch: int, fabric: Box) -> None:
    """A red frame round the epoch's limiting kernel, link, or edge towards the host."""
    limits = summary["limits"]
    limit = limits[epoch]
    if limit["kind"] == "kernel":
        mark = _box(panel, next(p for p in _places(summary, epoch) if p["name"] == limit["name"]))
    elif limit["kind"] == "link":
        link = summary["busiest_links"][epoch]
        x, y = panel.point(link["x"] + 0.5, link["y"] + 0.5)
        # The link may lie east of the corner that is shown.
        x = min(x, fabric.x + fabric.width)
        mark = Box(x - _MARK / 2, y - _MARK / 2, _MARK, _MARK, "none")
    else:
        x = fabric.x - _MARK / 2 if limit["name"] == "inputs" else fabric.x + fabric.width
        mark = fabric._replace(x=x, width=_MARK / 2)
    tightest = limit is max(limits, key=lambda other: other["seconds"])
    said = f"{limit['kind']}, {limit['name']}: {format_seconds(limit['seconds'])} a sample"
    scene.boxes.append(
        mark._replace(
            fill="none" if limit["kind"] == "kernel" else _LIMIT + "60",
            stroke=_LIMIT,
            thickness=2.5,
            tooltip=f"The modelled limit is {said}",
            data={"limit": "true"} if tightest else {},
        )
    )


def _draw_kernels(scene: Scene, panel: _Panel, summary: Data, epoch: int) -> None:
    for place in _places(summary, epoch):
        box = _box(panel, place)._replace(
            tooltip=_tooltip(place),
            data={"node": place["name"], "nodes": json.dumps(place["nodes"])},
        )
        scene.boxes.append(box._replace(thickness=min(_SEAM, box.width / 8, box.height / 8)))
        turns = f" x {place['turns']}" if place["turns"] > 1 else ""
        scene.texts += _label(box, place["name"] + turns)


def _tooltip(place: Data) -> str:
    cores = f"{place['kind']} on {place['width']} x {place['height']} cores: {place['layout']}"
    cost = f"{place['cycles']:,} modelled cycles, {format_bytes(place['bytes_per_core'])} a core"
    if (turns := place["turns"]) > 1:
        return "\n".join([f"{place['name']} and {turns - 1} like it, in turn", cores, cost])
    return "\n".join([*place["nodes"], cores, cost])


def _label(box: Box, name: str) -> list[Text]:
    """As much of the name's end as the box has room for, on up to three lines."""
    room = int((box.width - 6) / (_SMALL_FONT * CHARACTER_WIDTH))
    rows = min(int((box.height - 2) / (_SMALL_FONT + 2)), 3)
    if room < 8 or rows < 1:
        return []
    shown = name if len(name) <= room * rows else "…" + name[1 - room * rows :]
    lines = [shown[start : start + room] for start in range(0, len(shown), room)]
    return [
        Text(box.x + 3, box.y + 7 + row * (_SMALL_FONT + 2), line, _SMALL_FONT)
        for row, line in enumerate(lines)
    ]


def _draw_routes(
    scene: Scene, panel: _Panel, summary: Data, epoch: int, shown: tuple[int, int]
) -> None:
    """A route's middle lane is thicker for more traffic, with a dot at its end.

    Faint lines show the outermost lanes.
    """
    routes = [route for route in summary["routes"] if route["epoch"] == epoch]
    traffic = [route["lanes"] * route["wavelets_per_lane"] for route in routes]
    for route, wavelets in zip(routes, traffic, strict=True):
        first, middle, last = (
            [panel.point(min(x + 0.5, shown[0]), min(y + 0.5, shown[1])) for x, y in path]
            for path in route["paths"]
        )
        color = _HOST_ROUTE if None in (route["source"], route["target"]) else _ROUTE
        scene.lines += [Line(lane, color[:-2] + _FAINT, 0.6) for lane in (first, last)]
        scene.lines.append(Line(middle, color, 0.7 + 1.5 * math.sqrt(wavelets / max(traffic))))
        x, y = middle[-1]
        scene.boxes.append(Box(x - 2, y - 2, 4, 4, color, "none"))
