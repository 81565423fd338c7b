"""Draw a plan: a box for each partition, coloured by device, and folded until it can be read."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from flowrt.display import layout
from flowrt.display.names import counted, printable, shorten
from flowrt.display.units import format_bytes, format_flops, format_seconds
from flowrt.errors import InvalidArgument
from flowrt.observe.pictures import folding
from flowrt.observe.pictures.colours import device_colours, heat
from flowrt.observe.pictures.group_tree import GroupTree, Item

if TYPE_CHECKING:
    import graphviz

FORMATS = ("svg", "png", "pdf", "dot")

Edges = dict[tuple[Item, Item], dict[str, str]]

_MOST_BOXES = 48
_MOST_EDGES = 120
# Graphviz takes minutes over thousands of labelled curves, and nobody could read them.
_MOST_LABELLED_EDGES = 300
_LABEL_LENGTH = 44
_TITLE_SPACES = 92
_CAPTION_LENGTH = 170
_TOOLTIP_LENGTH = 300
_TOOLTIP_LINES = 8

_FONT = {"fontname": "Helvetica", "fontsize": "11"}
_GREY = "#667085"
_GRAPH = {**_FONT, "labelloc": "t", "ranksep": "0.16", "nodesep": "0.22", "pad": "0.15"}
_NODE = {**_FONT, "shape": "box", "style": "rounded,filled", "fillcolor": "white"}
_NODE |= {"color": _GREY, "height": "0.3", "margin": "0.12,0.05"}
_EDGE = {**_FONT, "fontsize": "9", "color": _GREY, "fontcolor": _GREY, "arrowsize": "0.6"}
_HURRIED = {"splines": "line", "nslimit": "1", "nslimit1": "1", "mclimit": "0.1", "ranksep": "0.4"}


class Picture:
    def __init__(
        self,
        group_tree: GroupTree,
        caption: Sequence[str],
        seconds: Mapping[str, float] | None = None,
        expand: Iterable[str] = (),
    ) -> None:
        """`seconds`, by node, is shown as heat. `expand` names the parts to show unfolded."""
        self._group_tree, self._caption = group_tree, caption
        self._flops = folding.totals(group_tree, group_tree.flops)
        slow = {name: 1 for name, i in group_tree.nodes.items() if i.node and i.node.kernel_reason}
        self._slow_nodes = folding.totals(group_tree, slow)
        self._seconds = None if seconds is None else folding.totals(group_tree, seconds)
        heaviest = folding.open_within(group_tree, _MOST_BOXES, self._seconds or self._flops)
        self._open = {*heaviest, *folding.open_to_show(group_tree, expand)}
        self._colours = device_colours(item.device for item in group_tree.nodes.values())
        self._ids = {item: f"n{index}" for index, item in enumerate(group_tree.root.walk())}
        self._boxes = [i for i in self._ids if i.parent in self._open and i not in self._open]
        times = self._seconds or {}
        self._hottest = max((times.get(box, 0) for box in self._boxes), default=0)

    def save(self, path: str | os.PathLike[str]) -> None:
        file_format = Path(path).suffix.lower().removeprefix(".")
        if file_format not in FORMATS:
            raise InvalidArgument(f"cannot draw to {str(path)!r}: use .{', .'.join(FORMATS)}")
        Path(path).write_bytes(self.render(file_format))

    def render(self, file_format: str) -> bytes:
        import graphviz

        edges = self._edges()
        kept = self._shortest(edges)
        left_out = len(edges) - len(kept)
        note = f"Left out: {counted(left_out, 'long edge')}." if left_out else ""
        caption = _text(*self._caption, note, " ", length=_CAPTION_LENGTH)
        dot = graphviz.Digraph(
            "plan", graph_attr={**_GRAPH, "label": caption}, node_attr=_NODE, edge_attr=_EDGE
        )
        # Ranking cluster by cluster fails on the cycles that folding can make.
        dot.graph_attr["newrank"] = "true"
        self._add_children(dot, self._group_tree.root)
        self._add_edges(dot, kept)
        source: str = dot.source
        return source.encode() if file_format == "dot" else layout.render(source, file_format)

    def _add_children(self, dot: graphviz.Digraph, group: Item) -> None:
        for item in group.children:
            if item not in self._open:
                dot.node(self._ids[item], **self._box(item))
            elif item.kind in ("partition", "scope", "subgraph", "block"):
                with dot.subgraph(name=f"cluster_{self._ids[item]}") as frame:
                    frame.attr(labeljust="l", **self._frame(item))
                    self._add_children(frame, item)
            else:
                self._add_children(dot, item)

    def _frame(self, group: Item) -> dict[str, str]:
        colour = self._colours[group.device]
        tooltip = _tooltip(group.name)
        if group.kind != "partition":
            look = {"style": "rounded,dashed", "penwidth": "0.8", "fontsize": "10"}
            return look | {"label": _text(group.label), "color": colour, "tooltip": tooltip}
        label = _text(f"{group.name} on {group.device}", self._cost(group), end=r"\l")
        look = {"style": "rounded,filled", "penwidth": "2", "fillcolor": f"{colour}18"}
        # Graphviz routes edges through titles, so trailing spaces push this one to the left.
        label += " " * _TITLE_SPACES + r"\l"
        return look | {"label": label, "color": colour, "tooltip": tooltip}

    def _box(self, item: Item) -> dict[str, str]:
        look, tooltip = {}, [item.name]
        if self._seconds is not None:
            look["fillcolor"] = heat(self._seconds[item], self._hottest)
        if item.children:
            title = f"{item.name} on {item.device}" if item.kind == "partition" else item.label
            slow = (
                f"{self._slow_nodes[item]:,.0f} on slow kernels" if self._slow_nodes[item] else ""
            )
            lines = [title, item.detail, self._cost(item), slow]
            colour = self._colours.get(item.device, _GREY)
            look |= {"shape": "box3d", "style": "filled", "color": colour, "margin": "0.14,0.09"}
        elif item.node is None:
            lines = [item.label, item.detail]
            look = {"fillcolor": "#344054", "color": "#344054", "fontcolor": "white"}
        else:
            node = item.node
            tooltip += [node.reason, node.kernel_reason]
            lines = self._node_lines(item, node.kernel if node.kernel_reason else "")
            if item.kind == "transfer":
                lines = [f"Transfer {format_bytes(node.bytes)}"]
                lines.append(f"{node.source} → {item.device}")
                look = {"fillcolor": "#E4E7EC", "shape": "octagon", "style": "filled"}
                look["margin"] = "0.02,0.01"
        return look | {"label": _text(*lines), "tooltip": _tooltip(*tooltip)}

    def _node_lines(self, item: Item, kernel: str) -> list[str]:
        title = " · ".join(filter(None, [item.detail, kernel, self._time(item)]))
        return [title] if item.label == item.detail else [title, item.label]

    def _cost(self, group: Item) -> str:
        size = counted(group.count, group.kind if group.kind in ("input", "output") else "node")
        if self._seconds is None and self._flops[group]:
            return f"{size} · {format_flops(self._flops[group])}"
        return " · ".join(filter(None, [size, self._time(group)]))

    def _time(self, item: Item) -> str:
        if self._seconds is None or not self._seconds[item]:
            return ""
        share = self._seconds[item] / self._seconds[self._group_tree.root]
        return format_seconds(self._seconds[item]) + (f" ({share:.0%})" if share >= 0.01 else "")

    def _edges(self) -> Edges:
        """The edges between the visible boxes."""
        shown_as = {self._group_tree.root: self._group_tree.root}
        for group in self._group_tree.root.walk():
            for item in group.children:
                shown_as[item] = item if group in self._open else shown_as[group]
        edges: Edges = defaultdict(dict)
        for source, target, values in self._group_tree.edges:
            if shown_as[source] is not shown_as[target]:
                edges[shown_as[source], shown_as[target]].update(values)
        return edges

    def _shortest(self, edges: Edges) -> Edges:
        """Keep only short edges, since folding a dense graph joins nearly every pair of boxes."""
        place = {item: index for index, item in enumerate(self._boxes)}
        room = max(_MOST_EDGES, 2 * len(place))
        kept = set(sorted(edges, key=lambda pair: abs(place[pair[1]] - place[pair[0]]))[:room])
        return {pair: values for pair, values in edges.items() if pair in kept}

    def _add_edges(self, dot: graphviz.Digraph, edges: Edges) -> None:
        crowded = len(edges) > _MOST_LABELLED_EDGES
        if crowded:
            dot.graph_attr.update(_HURRIED)
        for (source, target), values in edges.items():
            # A transfer's value is already named on the way in.
            label = None if crowded or source.kind == "transfer" else _text(*_carried(values))
            tooltip = _tooltip(*values) or " "
            dot.edge(self._ids[source], self._ids[target], label, tooltip=tooltip)


def _carried(values: Mapping[str, str]) -> list[str]:
    if len(values) > 2:
        return [f" {len(values):,} values"]
    # Nearly every tensor is float32, so only other types are named.
    return [f" {spec.removeprefix('float32')}" for spec in values.values()]


def _tooltip(*lines: str) -> str:
    # Graphviz unescapes a tooltip twice.
    doubled = (printable(line).replace("\\", "\\\\") for line in lines[:_TOOLTIP_LINES])
    return _text(*doubled, length=_TOOLTIP_LENGTH)


def _text(*lines: str, length: int = _LABEL_LENGTH, end: str = r"\n") -> str:
    """Lines from a model, as a label in which nothing is an escape, an entity or markup."""
    import graphviz

    plain = (shorten(printable(line), length) for line in lines if line)
    escaped = (graphviz.escape(line).replace("&", "&amp;") + end for line in plain)
    label: str = graphviz.nohtml("".join(escaped).removesuffix(r"\n"))
    return label
