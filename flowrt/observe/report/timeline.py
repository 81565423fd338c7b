"""The runs that the report's timeline can show, each divided into lanes."""

from collections import defaultdict
from collections.abc import Mapping

from flowrt.observe.report.columns import Data
from flowrt.observe.traces.measurements import Measurements
from flowrt.observe.traces.nesting import depths
from flowrt.observe.traces.timings import StepKey, step_key
from flowrt.observe.traces.trace_file import event_count
from flowrt.schedule.timeline import TaskEvent, Timeline

# The tables cover every run. The timeline holds only some, so that the file opens quickly.
_MOST_EVENTS = 30_000
_MOST_RUNS = 50


def timeline_data(trace: Measurements, places: Mapping[StepKey, int]) -> list[Data]:
    """`places` are the steps' positions in the report's list of them."""
    typical = trace._typical_run
    room = min(_MOST_RUNS, _MOST_EVENTS // event_count(typical))
    return [
        {
            "number": index + 1,
            "typical": run is typical,
            "seconds": (run.end_ns - run.start_ns) / 1e9,
            "lanes": _lanes(trace, run, places),
        }
        for index, run in enumerate(trace._runs)
        if index < room or run is typical
    ]


def _lanes(trace: Measurements, run: Timeline, places: Mapping[StepKey, int]) -> list[Data]:
    """One for each thread, and one for each device that times its own steps."""
    lanes: dict[tuple[str, str], list[Data]] = defaultdict(list)
    for task in sorted(run.tasks, key=lambda task: (task.worker, task.start_ns)):
        data = _task(task, run.start_ns, places)
        if task.name in trace.plan._timed_on_device:
            lanes[task.worker, f"thread {task.thread}"].append(data | {"steps": []})
            lanes[task.worker, task.device].append(data)
        else:
            lanes[task.worker, f"thread {task.thread}"].append(data)
    return [{"worker": w, "name": name, "tasks": tasks} for (w, name), tasks in lanes.items()]


def _task(task: TaskEvent, origin_ns: int, places: Mapping[StepKey, int]) -> Data:
    return {
        "name": task.name,
        "device": task.device,
        "shard": task.shard,
        "start": (task.start_ns - origin_ns) / 1e9,
        "end": (task.end_ns - origin_ns) / 1e9,
        "steps": [
            (places[step_key(task, s)], s.start_ns - origin_ns, s.end_ns - origin_ns, depth)
            for s, depth in zip(task.steps, depths(task.steps), strict=True)
        ],
    }
