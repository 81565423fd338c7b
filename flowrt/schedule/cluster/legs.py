"""Group a plan's tasks into legs: what one worker does with a batch before it passes it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from flowrt.device.backend import Partition, device_kind
from flowrt.graph import Graph, Weight
from flowrt.partition.assign import HOST
from flowrt.partition.plan import TaskPlan
from flowrt.partition.transfer import Transfer
from flowrt.schedule.tasks import boundary


@dataclass(frozen=True, eq=False)
class Leg:
    """One Dask task. Its transfers are in it, since Dask moves a task's inputs to its worker."""

    name: str
    device: str
    """The CPU device whose worker runs it. Other kinds of device hang from the host."""
    tasks: Sequence[Partition | Transfer]
    inputs: Sequence[str]
    outputs: Sequence[str]


def legs_of(plan: TaskPlan) -> list[Leg]:
    runs = [(device, list(run)) for device, run in groupby(_beside_readers(plan), key=_home)]
    needed = set(plan.graph.outputs)
    legs: list[Leg] = []
    for device, tasks in reversed(runs):
        read = dict.fromkeys(name for task in tasks for name in boundary(task)[0])
        written = dict.fromkeys(name for task in tasks for name in boundary(task)[1])
        inputs = [name for name in read if name not in written]
        if outputs := [name for name in written if name in needed]:
            name = next((task for task in tasks if isinstance(task, Partition)), tasks[0]).name
            legs.insert(0, Leg(name, device, tasks, inputs, outputs))
            needed.update(inputs)
    return legs


def weight_bytes(legs: Sequence[Leg]) -> dict[str, int]:
    """What each device's worker must hold."""
    held: dict[str, dict[str, int]] = {}
    for leg in legs:
        graphs = [task.graph for task in leg.tasks if isinstance(task, Partition)]
        sizes = {weight.key: weight.nbytes for graph in graphs for weight in _weights(graph)}
        held.setdefault(leg.device, {}).update(sizes)
    return {device: sum(sizes.values()) for device, sizes in held.items()}


def _weights(graph: Graph) -> list[Weight]:
    inner = [w for node in graph for body in node.subgraphs.values() for w in _weights(body)]
    return [*graph.constants.values(), *inner]


def _home(task: Partition | Transfer) -> str:
    return task.device if device_kind(task.device) == "cpu" else HOST


def _beside_readers(plan: TaskPlan) -> list[Partition | Transfer]:
    """The tasks in order, with each transfer put off until just before its first reader."""
    waiting = {move.node.outputs[0]: move for move in plan.transfers}
    ordered: list[Partition | Transfer] = []
    for part in plan.partitions:
        ordered += [waiting.pop(name) for name in part.graph.inputs if name in waiting]
        ordered.append(part)
    return [*ordered, *waiting.values()]
