"""Group a plan's tasks into stages: what one worker does with a batch before it passes it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from flowrt.device.backend import Partition, device_kind
from flowrt.partition.assign import HOST
from flowrt.partition.plan import TaskPlan
from flowrt.partition.stages import node_weights
from flowrt.partition.transfer import Transfer
from flowrt.schedule.tasks import boundary


@dataclass(frozen=True, eq=False)
class Stage:
    """One Dask task. Its transfers are in it, since Dask moves a task's inputs to its worker."""

    name: str
    device: str
    """The CPU device whose worker runs it. Other kinds of device hang from the host."""
    tasks: Sequence[Partition | Transfer]
    inputs: Sequence[str]
    outputs: Sequence[str]


def stages_of(plan: TaskPlan) -> list[Stage]:
    runs = [(device, list(run)) for device, run in groupby(_beside_readers(plan), key=_home)]
    needed = set(plan.graph.outputs)
    stages: list[Stage] = []
    for device, tasks in reversed(runs):
        read = dict.fromkeys(name for task in tasks for name in boundary(task)[0])
        written = dict.fromkeys(name for task in tasks for name in boundary(task)[1])
        inputs = [name for name in read if name not in written]
        if outputs := [name for name in written if name in needed]:
            name = next((task for task in tasks if isinstance(task, Partition)), tasks[0]).name
            stages.insert(0, Stage(name, device, tasks, inputs, outputs))
            needed.update(inputs)
    return stages


def weight_bytes(stages: Sequence[Stage]) -> dict[str, int]:
    """What each device's worker must hold."""
    held: dict[str, dict[str, int]] = {}
    for stage in stages:
        sizes = held.setdefault(stage.device, {})
        for graph in [task.graph for task in stage.tasks if isinstance(task, Partition)]:
            for node in graph:
                sizes.update(node_weights(graph, node))
    return {device: sum(sizes.values()) for device, sizes in held.items()}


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
