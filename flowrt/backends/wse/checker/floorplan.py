"""Validates one epoch of a model's floorplan, given as dictionaries and lists."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from flowrt.backends.wse.checker.cycles import cycle_faults
from flowrt.backends.wse.checker.faults import IllegalPlacement
from flowrt.backends.wse.checker.geometry import Rectangle, rectangle_faults
from flowrt.backends.wse.checker.tiles import Data, tile_faults


class _Segment(NamedTuple):
    """A straight run over the links `low` to `high - 1` of one row or column, in one direction.

    `signal` is a color and a stream. A route that names no stream has one of its own.
    """

    low: int
    high: int
    route: int
    signal: tuple[int, Hashable]
    load: float


def check_floorplan(floorplan: Data) -> float:
    """The load on the busiest link. Raises IllegalPlacement with every rule that is broken.

    `floorplan` has the fabric's `width`, `height`, `memory` a core and `colors`, perhaps with
    some `kept_colors` that no route may use, and:

    - `blocks`, each with `name`, `x`, `y`, `width`, `height` and its fullest core's `memory`,
      perhaps with the `sources` that it must have routes from, the tiles of `tile_faults` and
      the `cycles` of `cycle_faults`, which also needs `multiply_add_cycles` and `setup_cycles`;
    - `routes`, each with a `source` and a `target` block (None is the host, at the fabric's edge),
      a `color`, a `path` of corner cores, and perhaps a `load` and a `stream`.

    Routes may share a color on a link only if they carry the same stream, which counts once.
    """
    fabric = Rectangle("fabric", 0, 0, floorplan["width"], floorplan["height"], floorplan["memory"])
    rectangles = [
        Rectangle(*(block[key] for key in Rectangle._fields)) for block in floorplan["blocks"]
    ]
    faults = list(rectangle_faults(rectangles, fabric))
    names = Counter(rectangle.name for rectangle in rectangles)
    faults += [f"{count} blocks are named {name}" for name, count in names.items() if count > 1]

    blocks = {rectangle.name: rectangle for rectangle in rectangles}
    routes = floorplan.get("routes", [])
    joined = {(route["source"], route["target"]) for route in routes}
    for block in floorplan["blocks"]:
        faults += [f"{block['name']} {cause}" for cause in _block_faults(block, floorplan, joined)]
    free = set(range(floorplan.get("colors", 0))) - set(floorplan.get("kept_colors", ()))
    for route in routes:
        causes = _route_faults(route, blocks, fabric, free)
        faults += [f"{_title(route)} {cause}" for cause in causes]
    busiest = 0.0
    for segments in _tracks(routes):
        for sharing in _overlaps(segments):
            faults += _color_clashes(routes, sharing)
            loads = {segment.signal: segment.load for segment in sharing}
            busiest = max(busiest, sum(loads.values()))
    if faults:
        raise IllegalPlacement(list(dict.fromkeys(faults)))
    return busiest


def _block_faults(
    block: Data, fabric: Data, joined: set[tuple[str | None, str | None]]
) -> Iterator[str]:
    if "split" in block:
        yield from tile_faults(block)
    if "cycles" in block:
        yield from cycle_faults(block, fabric)
    for source in block.get("sources", ()):
        if (source, block["name"]) not in joined:
            yield f"has no route from {source or 'the host'}"


def _route_faults(
    route: Data, blocks: Mapping[str, Rectangle], fabric: Rectangle, free_colors: set[int]
) -> Iterator[str]:
    path = route["path"]
    if route["color"] not in free_colors:
        yield f"has color {route['color']}, which is not free"
    if not path:
        yield "has no path"
        return
    if not all(fabric.holds(x, y) for x, y in path):
        yield "leaves the fabric"
    if any(a[0] != b[0] and a[1] != b[1] for a, b in pairwise(path)):
        yield "has a leg that is not straight"
    for name, (x, y) in ((route["source"], path[0]), (route["target"], path[-1])):
        if name is None:
            if x not in (0, fabric.width - 1) and y not in (0, fabric.height - 1):
                yield f"meets the host at ({x}, {y}), which is not on the fabric's edge"
        elif name not in blocks:
            yield f"names {name}, which is not placed"
        elif not blocks[name].holds(x, y):
            yield f"has an end at ({x}, {y}), outside {name}"


def _tracks(routes: Sequence[Data]) -> Iterable[list[_Segment]]:
    """The segments in each direction of each row and column."""
    tracks = defaultdict(list)
    for number, route in enumerate(routes):
        stream = route.get("stream")
        signal = route["color"], (number,) if stream is None else stream
        carried = number, signal, route.get("load", 0)
        for (x0, y0), (x1, y1) in pairwise(route["path"]):
            if x0 != x1:
                tracks["row", y0, x0 < x1].append(_Segment(min(x0, x1), max(x0, x1), *carried))
            elif y0 != y1:
                tracks["column", x0, y0 < y1].append(_Segment(min(y0, y1), max(y0, y1), *carried))
    return tracks.values()


def _overlaps(segments: list[_Segment]) -> Iterator[list[_Segment]]:
    """The segments that share a link, at each link where one begins. Load peaks only there."""
    sharing: list[_Segment] = []
    begins = attrgetter("low")
    for link, joining in groupby(sorted(segments, key=begins), begins):
        sharing = [*(segment for segment in sharing if segment.high > link), *joining]
        yield sharing


def _color_clashes(routes: Sequence[Data], sharing: list[_Segment]) -> Iterator[str]:
    holders: dict[int, _Segment] = {}
    for segment in sharing:
        color, _ = segment.signal
        holder = holders.setdefault(color, segment)
        if holder.signal != segment.signal:
            pair = f"{_title(routes[holder.route])} and {_title(routes[segment.route])}"
            yield f"{pair} share a link in color {color}"


def _title(route: Data) -> str:
    return f"the route from {route['source'] or 'the host'} to {route['target'] or 'the host'}"
