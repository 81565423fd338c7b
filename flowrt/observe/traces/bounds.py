"""What limits a run beyond its nodes' own time: overheads, the critical path and memory."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from flowrt.device.work import byte_count
from flowrt.observe.traces.timings import StepKey, Timings, step_key
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline


@dataclass(frozen=True)
class Overhead:
    scheduling: float
    """Seconds in which no task ran: checking feeds, Dask, the network, handing over results."""
    in_tasks: float
    """Seconds in which some task ran but no node: binding shapes, buffers, the trace itself."""


def overhead(runs: Sequence[Timeline]) -> Overhead:
    outside, inside = [], []
    for run in runs:
        in_tasks = _covered(run.tasks)
        outside.append(max(0, run.end_ns - run.start_ns - in_tasks))
        inside.append(max(0, in_tasks - _covered(s for task in run.tasks for s in task.steps)))
    return Overhead(statistics.median(outside) / 1e9, statistics.median(inside) / 1e9)


def between_tasks(run: Timeline) -> float:
    """The seconds in which no task ran, from the start of the first to the end of the last."""
    first = min((task.start_ns for task in run.tasks), default=0)
    last = max((task.end_ns for task in run.tasks), default=0)
    return (last - first - _covered(run.tasks)) / 1e9


def _covered(events: Iterable[TaskEvent | StepEvent]) -> int:
    """The length of the union of the events' intervals."""
    total, reached = 0, -sys.maxsize
    for start, end in sorted((event.start_ns, event.end_ns) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def critical_path(run: Timeline, timings: Timings, task_order: Sequence[str]) -> list[StepKey]:
    """The slowest chain of steps in which each reads the one before, by their median times.

    A subgraph's steps run one after another, so they are on the path if their parent is.
    """
    steps = {step_key(task, step): step for task, step in _in_plan_order(run, task_order)}
    inside = defaultdict(list)
    for key, step in steps.items():
        if step.parent:
            inside[key[0], step.parent].append(key)

    def with_inner(key: StepKey) -> list[StepKey]:
        return [*(each for inner in inside.get(key, ()) for each in with_inner(inner)), key]

    writers: dict[str, StepKey] = {}
    finish: dict[StepKey | None, float] = {None: 0.0}
    before: dict[StepKey, StepKey | None] = {}
    for key, step in steps.items():
        if not step.parent:
            sources = [writers[value] for value in step.node.reads if value in writers]
            before[key] = max(sources, key=finish.__getitem__, default=None)
            seconds = sum(timings.nodes[each].seconds for each in with_inner(key))
            finish[key] = finish[before[key]] + seconds
            writers.update(dict.fromkeys(step.node.writes, key))
    path: list[StepKey] = []
    last = max(before, key=finish.__getitem__, default=None)
    while last is not None:
        path += with_inner(last)[::-1]
        last = before[last]
    return path[::-1]


def _in_plan_order(run: Timeline, task_order: Sequence[str]) -> list[tuple[TaskEvent, StepEvent]]:
    # Aligned clocks still differ a little, so a reader may seem to start before its source.
    place = {name: index for index, name in enumerate(task_order)}
    tasks = sorted(run.tasks, key=lambda task: place.get(task.name, len(place)))
    return [(task, step) for task in tasks for step in task.steps]


def peak_tensor_bytes(run: Timeline, results: Collection[str]) -> int:
    """The peak size of the live intermediate tensors. `results` live to the end."""
    steps = [(task.shard, step) for task in run.tasks for step in task.steps]
    last_read: dict[tuple[int, str], int] = {}
    for shard, step in sorted(steps, key=lambda pair: pair[1].end_ns):
        last_read.update({(shard, value): step.end_ns for value in step.node.reads})
    changes = []
    for shard, step in steps:
        # A view takes the place of its input without a moment of overlap.
        born = step.end_ns if step.node.operator.kind == "view" else step.start_ns
        for value, spec in zip(step.node.outputs, step.outputs, strict=False):
            changes.append((born, byte_count(spec)))
            if value not in results:
                changes.append((last_read.get((shard, value), step.end_ns), -byte_count(spec)))
    alive = peak = 0
    for _, change in sorted(changes):
        alive += change
        peak = max(peak, alive)
    return peak


def peak_process_bytes() -> int | None:
    """This process's peak resident memory, or None if the system does not report it."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
