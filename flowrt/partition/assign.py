"""Choose a device for each node, and say why."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from flowrt.device.backend import Backend, Backends, RemoteBackend, device_kind
from flowrt.device.settings import Settings
from flowrt.device.work import assume_sizes
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.regions import extract
from flowrt.partition.cut import better_on_host
from flowrt.partition.derived_sizes import derive_sizes
from flowrt.partition.islands import Prices, islands
from flowrt.partition.late_expand import expand_late
from flowrt.partition.stages import cut_into_stages
from flowrt.passes import expand

HOST = "cpu:0"
REFUSES = "refuses it"


@dataclass(frozen=True)
class Placement:
    device: str
    reason: str
    explicit: bool = False


class Patterns:
    """`options.placement`, matched against the names of the model's own nodes."""

    def __init__(self, placement: Sequence[tuple[str, str]], model: Graph) -> None:
        self._rules = list(placement)
        self._last_match: dict[str, int] = {}
        names = {alias: node.name for node in model for alias in node.aliases}
        for index, (pattern, _) in enumerate(placement):
            matches = re.compile(fnmatch.translate(pattern)).match
            matched = [name for alias, name in names.items() if alias == pattern or matches(alias)]
            if not matched:
                examples = [repr(node.path) for node in islice(model, 3)]
                raise InvalidArgument(
                    f"the placement pattern {pattern!r} matches no node; "
                    f"the model's nodes have names such as {', '.join(examples)}"
                )
            self._last_match.update(dict.fromkeys(matched, index))

    def find(self, node: Node) -> Placement | None:
        found = [self._last_match[name] for name in node.origins if name in self._last_match]
        if not found:
            return None
        pattern, device = self._rules[max(found)]
        return Placement(_full_name(device), f"placement pattern {pattern!r}", explicit=True)


def assign(
    graph: Graph, patterns: Patterns, settings: Settings, backends: Backends
) -> dict[Node, Placement]:
    """A placement for every node. Portable nodes may be expanded to suit their device."""
    default = Placement(_full_name(settings.device), f"the session's device is {settings.device}")

    def wanted(node: Node) -> Placement:
        return patterns.find(node) or default

    def on_device(node: Node) -> bool:
        return device_kind(wanted(node).device) != "cpu"

    if settings.optimize and any(node.op == "Expand" and on_device(node) for node in graph):
        expand_late(graph, on_device)
    for node in graph.ordered():
        _expand_if_that_helps(graph, node, backends[wanted(node).device])
    placements = {}
    for node in graph.ordered():
        placement = wanted(node)
        if refusal := backends[placement.device].refuses(graph, node):
            placement = Placement(HOST, f"{placement.device} {REFUSES}: {refusal}")
        placements[node] = placement
    _recall_to_host(graph, placements, backends)
    if settings.stages > 1:
        free = [node for node, p in placements.items() if p.device == HOST and not p.explicit]
        stages = cut_into_stages(graph, free, settings.stages, backends[HOST], settings.stage_bytes)
        for index, stage in enumerate(stages):
            why = f"stage {index + 1} of {len(stages)}, balanced by estimated time"
            for node in stage:
                earlier = "" if placements[node] is default else f"{placements[node].reason}; "
                placements[node] = Placement(f"cpu:{index}", earlier + why)
    _put_host_work_first(graph, placements)
    return placements


def _recall_to_host(graph: Graph, placements: dict[Node, Placement], backends: Backends) -> None:
    """Take back the nodes that do not repay their transfers: whole islands, or their edges."""
    for device in dict.fromkeys(placement.device for placement in placements.values()):
        if not isinstance(backend := backends[device], RemoteBackend):
            continue
        nodes = [node for node, placement in placements.items() if placement.device == device]
        sizes = derive_sizes(graph, assume_sizes(graph)).all
        prices = Prices(graph, backend, backends[HOST], sizes)
        for island in islands(nodes, prices):
            named = {node for node in island.nodes if placements[node].explicit}
            if not island.small:
                for saving in better_on_host(island.nodes, named, prices):
                    why = (
                        f"cheaper before or after {device}: an estimated "
                        f"{saving.host_seconds * 1e6:,.0f} µs of work here saves "
                        f"{saving.transfer_seconds * 1e6:,.0f} µs of transfers"
                    )
                    placements.update(dict.fromkeys(saving.nodes, Placement(HOST, why)))
            elif not named:
                why = (
                    f"too small for {device}: an estimated {island.host_seconds * 1e6:,.0f} µs of "
                    f"work here would need {island.transfer_seconds * 1e6:,.0f} µs of transfers"
                )
                placements.update(dict.fromkeys(island.nodes, Placement(HOST, why)))


def _put_host_work_first(graph: Graph, placements: dict[Node, Placement]) -> None:
    """Move up CPU nodes that depend on no device, so they do not split a device's partition."""
    early: dict[Node, None] = {}
    for node, placement in placements.items():
        producers = filter(None, map(graph.producer, node.reads))
        if device_kind(placement.device) == "cpu" and all(p in early for p in producers):
            early[node] = None
    if len(early) == len(placements):
        return
    shift = 1 + max(node.position for node in graph)
    for node in early:
        moved = replace(node, position=node.position - shift)
        graph.remove(node)
        graph.add(moved)
        placements[moved] = placements.pop(node)


def _full_name(device: str) -> str:
    if device_kind(device) == "cpu" and not re.fullmatch(r"cpu(:(0|[1-9][0-9]*))?", device):
        raise InvalidArgument(f"a CPU device is 'cpu' or 'cpu:N', got {device!r}")
    return HOST if device == "cpu" else device


def _expand_if_that_helps(graph: Graph, node: Node, backend: Backend) -> None:
    if node not in graph or not backend.refuses(graph, node):
        return
    trial = extract(graph, [node], node.name)
    if expand(trial, node) and not any(backend.refuses(trial, part) for part in trial):
        expand(graph, node)
