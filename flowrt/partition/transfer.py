"""Transfer nodes: the only way a value changes device."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from flowrt.device.backend import device_kind
from flowrt.graph import Graph, Node
from flowrt.partition.assign import HOST, Placement
from flowrt_kernels.registry import Operator
from flowrt_kernels.specs import read_only

# Not registered, so that no model can name it. `schedule.tasks` makes the move between devices.
TRANSFER = Operator("Transfer", "", 1, read_only, lambda call: call[0], custom=True)


@dataclass(frozen=True, eq=False)
class Transfer:
    name: str
    node: Node

    @property
    def source(self) -> str:
        return str(self.node.attributes["source"])

    @property
    def device(self) -> str:
        return str(self.node.attributes["target"])


def insert_transfers(
    graph: Graph,
    placements: dict[Node, Placement],
    fed: Collection[tuple[str, str]] = (),
    kept: Collection[tuple[int, str]] = (),
) -> None:
    """Put a Transfer on every edge between devices: one for each value and destination.

    Feeds and results live in host memory, which every CPU device can read. The exceptions are
    `fed`, inputs by name, and `kept`, outputs by index, each with its device. Weights are moved
    once, when a partition is compiled.
    """
    homes = {value: placements[node].device for node in graph for value in node.writes}
    homes.update(fed)
    moved: dict[tuple[str, str], str] = {}

    def on(device: str, value: str, reader_position: int) -> str:
        source = homes.get(value, device if device_kind(device) == "cpu" else HOST)
        if not value or value in graph.constants or source == device:
            return value
        if (value, device) not in moved:
            copy = moved[value, device] = graph.fresh_name(f"{value}@{device}")
            graph.specs[copy] = graph.spec(value)
            route = {"source": source, "target": device}
            name = f"{value} to {device}"
            node = Node(name, TRANSFER, (value,), (copy,), route, position=reader_position)
            graph.add(node)
            placements[node] = Placement(device, f"{device} needs {value!r} from {source}")
        return moved[value, device]

    for node in graph.ordered():
        device = placements[node].device
        inputs = tuple(on(device, value, node.position) for value in node.inputs)
        captures = tuple(on(device, value, node.position) for value in node.captures)
        if (inputs, captures) != (node.inputs, node.captures):
            reader = replace(node, inputs=inputs, captures=captures)
            graph.remove(node)
            graph.add(reader)
            placements[reader] = placements.pop(node)
    end = max((node.position for node in graph), default=0)
    graph.outputs = [
        value if device_kind(home) == "cpu" or (index, home) in kept else on(HOST, value, end)
        for index, value in enumerate(graph.outputs)
        for home in [homes.get(value, HOST)]
    ]
