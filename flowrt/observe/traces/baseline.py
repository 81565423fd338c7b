"""Read a saved trace, flowrt's or ONNX Runtime's, and compare its times with a new one's."""

from __future__ import annotations

import json
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.graph.lazy_networkx import nx
from flowrt.observe.traces.timings import NodeTime
from flowrt.observe.traces.trace_file import FORMAT_VERSION, NODE_SUFFIX, VERSION_KEY

_MOST_BYTES = 2**30
# ONNX Runtime names a fused node by adding a few words to one of the model's names.
_MOST_ADDED_WORDS = 12


@dataclass(frozen=True)
class SavedNode:
    name: str
    op: str
    seconds: float
    origins: tuple[str, ...]


@dataclass(frozen=True)
class Baseline:
    runtime: str
    seconds: float
    nodes: list[SavedNode]


@dataclass(frozen=True)
class Change:
    """The same work in both traces. A time is None if only the other trace has the work."""

    name: str
    seconds: float | None
    other_seconds: float | None

    @property
    def difference(self) -> float:
        return (self.seconds or 0) - (self.other_seconds or 0)


def read_baseline(path: str | os.PathLike[str]) -> Baseline:
    file, shown = Path(path), repr(str(path))
    if not file.is_file():
        raise NoSuchFile(f"the trace {shown} does not exist")
    if file.stat().st_size > _MOST_BYTES:
        raise InvalidArgument(f"the trace {shown} is larger than 1 GiB")
    try:
        return _parse(json.loads(file.read_bytes()))
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {shown} as a trace: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"cannot read {shown} as a trace: an event is malformed") from error


def _parse(events: Any) -> Baseline:
    if not isinstance(events, list):
        raise ValueError("it must be a list of events, as `--output trace.json` writes")
    runs = [e for e in events if e.get("cat") == "Session" and e["name"] == "model_run"]
    if not runs:
        raise ValueError("it has no model_run event")
    version = int(runs[0].get("args", {}).get(VERSION_KEY, 0))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"its format is version {version}, and this flowrt reads up to {FORMAT_VERSION}"
        )
    by_name = defaultdict(list)
    steps = [e for e in events if e.get("cat") == "Node" and e["name"].endswith(NODE_SUFFIX)]
    for event in _with_own_times(steps):
        by_name[event["name"].removesuffix(NODE_SUFFIX)].append(event)
    nodes = [
        SavedNode(
            name,
            str(found[0]["args"]["op_name"]),
            # A node runs several times in a run if it is sharded or in a loop.
            _median_seconds(found) * len(found) / len(runs),
            tuple(map(str, found[0]["args"].get("origins", ()))),
        )
        for name, found in by_name.items()
    ]
    return Baseline("flowrt" if version else "ONNX Runtime", _median_seconds(runs), nodes)


def _with_own_times(events: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """An event, such as an If's, loses the time of those that ran inside it on its thread."""
    timed, enclosing = [], defaultdict[Any, list[tuple[float, dict[str, Any]]]](list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        stack, end = enclosing[event["pid"], event["tid"]], event["ts"] + event["dur"]
        while stack and stack[-1][0] < end:
            stack.pop()
        if stack:
            stack[-1][1]["dur"] = max(0, stack[-1][1]["dur"] - event["dur"])
        timed.append(own := dict(event))
        stack.append((end, own))
    return timed


def _median_seconds(events: Sequence[dict[str, Any]]) -> float:
    seconds = statistics.median_low(float(event["dur"]) for event in events) / 1e6
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{events[0]['name']!r} has the duration {seconds}")
    return seconds


def compare_nodes(rows: Sequence[NodeTime], baseline: Baseline) -> list[Change]:
    return _largest_first([work.change(work.principal.name) for work in _matched(rows, baseline)])


def compare_operators(rows: Sequence[NodeTime], baseline: Baseline) -> list[Change]:
    """Changes by operator. Work in both traces is listed under the new trace's operator."""
    by_operator: dict[str, _Work] = defaultdict(_Work)
    for work in _matched(rows, baseline):
        by_operator[work.principal.op].ours += work.ours
        by_operator[work.principal.op].theirs += work.theirs
    return _largest_first([work.change(op) for op, work in by_operator.items()])


@dataclass
class _Work:
    ours: list[NodeTime | SavedNode] = field(default_factory=list)
    theirs: list[NodeTime | SavedNode] = field(default_factory=list)

    @property
    def principal(self) -> NodeTime | SavedNode:
        return max(self.ours or self.theirs, key=lambda step: step.seconds)

    def change(self, name: str) -> Change:
        return Change(name, _sum(self.ours), _sum(self.theirs))


def _matched(rows: Sequence[NodeTime], baseline: Baseline) -> list[_Work]:
    """Group the steps of both traces that share any of the model's original nodes."""
    ours = [(row.name, *row.origins) for row in rows]
    known = {name for names in ours for name in names}
    theirs = [node.origins or (_model_name(node.name, known),) for node in baseline.nodes]
    same_work: Any = nx.utils.UnionFind()
    # A trace that does not look inside a subgraph is compared with the whole of it.
    saved = {name for names in theirs for name in names}
    opened = {row.parent for row in rows if not saved.isdisjoint(row.origins)}
    for row in rows:
        if row.parent and row.parent not in opened:
            same_work.union(row.parent, row.name)
    for names in ours + theirs:
        same_work.union(*names)
    groups: dict[str, _Work] = defaultdict(_Work)
    for row, names in zip(rows, ours, strict=True):
        groups[same_work[names[0]]].ours.append(row)
    for node, names in zip(baseline.nodes, theirs, strict=True):
        groups[same_work[names[0]]].theirs.append(node)
    return list(groups.values())


def _model_name(name: str, known: Collection[str]) -> str:
    """``/a/Relu`` for ``/a/Relu_output_0_nchwc``, if the model has that node."""
    if name in known:
        return name
    name = name.removeprefix("fused ")
    # A number after an underscore belongs to the name: /a/Add_1 is not /a/Add.
    ends = [mark.start() for mark in re.finditer(r"/|_(?!\d)|$", name)][-_MOST_ADDED_WORDS:]
    return next((name[:end] for end in reversed(ends) if name[:end] in known), name)


def _sum(steps: Sequence[NodeTime | SavedNode]) -> float | None:
    return sum(step.seconds for step in steps) if steps else None


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.difference))
