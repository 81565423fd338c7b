"""Write runs as Chrome trace events, in ONNX Runtime's schema. See docs/reference/traces.md."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flowrt.backends import provider_name
from flowrt.device.backend import Specs
from flowrt.device.work import byte_count
from flowrt.display.names import counted
from flowrt.observe.plan import Plan
from flowrt.observe.traces.modelled import ModelledStep, modelled_steps
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline
from flowrt_kernels.dtypes import onnx_name

FORMAT_VERSION = 1
VERSION_KEY = "flowrt_trace_version"
NODE_SUFFIX = "_kernel_time"

# About 100 MB, which trace viewers still open.
MOST_EVENTS = 200_000

_MODELLED = "modelled"
# Past any identifier that a system gives a thread.
_FIRST_DEVICE_TRACK = 2**30

Span = tuple[str, int, int]
Event = dict[str, Any]


def event_count(run: Timeline) -> int:
    return 2 + sum(1 + len(task.steps) for task in run.tasks)


def write(
    path: str | os.PathLike[str],
    runs: Sequence[Timeline],
    plan: Plan,
    setup: Sequence[Span] = (),
    runs_left_out: int = 0,
) -> None:
    """Runs are kept whole, from the first, until there are `MOST_EVENTS`."""
    kept, events = [], 0
    for run in runs:
        if events < MOST_EVENTS:
            kept.append(run)
            events += event_count(run)
    if left_out := runs_left_out + len(runs) - len(kept):
        message = f"the trace is full: it holds the first {counted(len(kept), 'run')}"
        warnings.warn(f"{message}, and leaves out {left_out:,}", stacklevel=3)
    listed = _Events(kept, plan, setup)
    with Path(path).open("w", encoding="utf-8") as file:
        file.write("[")
        for index, event in enumerate(listed):
            file.write(f"{',' if index else ''}\n{json.dumps(event)}")
        file.write("\n]\n")


class _Events:
    def __init__(self, runs: Sequence[Timeline], plan: Plan, setup: Sequence[Span]) -> None:
        self._runs, self._plan, self._setup = runs, plan, setup
        starts = [start for _, start, _ in setup] + [run.start_ns for run in runs]
        self._origin = min(starts, default=0)
        tasks = [task for run in runs for task in run.tasks]
        self._modelled = modelled_steps(plan) if runs else []
        # Workers on different machines may share a process id, so each is given one of its own.
        processes = ["", *sorted({task.worker for task in tasks} - {""})]
        processes += [_MODELLED] if self._modelled else []
        self._pids = {process: os.getpid() + index for index, process in enumerate(processes)}
        devices = sorted({(t.worker, t.device) for t in tasks if t.name in plan._timed_on_device})
        self._tracks = {place: _FIRST_DEVICE_TRACK + n for n, place in enumerate(devices)}

    def __iter__(self) -> Iterator[Event]:
        for span in self._setup:
            yield self._event("Session", "", os.getpid(), span, {})
        for run in self._runs:
            for task in sorted(run.tasks, key=lambda task: task.end_ns):
                yield from self._task_events(task)
            yield from self._run_events(run)
        for step in self._modelled:
            yield self._modelled_event(step)
        titles = {"": "caller", _MODELLED: f"modelled {self._plan._simulated_name} time, a sample"}
        for process in self._pids if len(self._pids) > 1 else ():
            yield self._title("process_name", process, 0, titles.get(process, f"worker {process}"))
        for (worker, device), track in self._tracks.items():
            yield self._title("thread_name", worker, track, device)

    def _title(self, kind: str, process: str, thread: int, title: str) -> Event:
        span = (kind, self._origin, self._origin)
        return self._event("Metadata", process, thread, span, {"name": title}) | {"ph": "M"}

    def _modelled_event(self, step: ModelledStep) -> Event:
        start, end = (self._runs[0].start_ns + round(at * 1e9) for at in (step.start, step.end))
        args = {"kernel": step.kernel, "partition": step.partition, "epoch": str(step.epoch)}
        args["modelled_seconds"] = repr(step.end - step.start)
        span = (f"{step.node} (modelled)", start, end)
        return self._event("Modelled", _MODELLED, step.lane + 1, span, args)

    def _run_events(self, run: Timeline) -> Iterator[Event]:
        if run.tasks:
            start = max(run.start_ns, min(task.start_ns for task in run.tasks))
            end = min(run.end_ns, max(task.end_ns for task in run.tasks))
            span = ("SequentialExecutor::Execute", start, max(start, end))
            yield self._event("Session", "", run.thread, span, {})
        span = ("model_run", run.start_ns, run.end_ns)
        yield self._event("Session", "", run.thread, span, {VERSION_KEY: str(FORMAT_VERSION)})

    def _task_events(self, task: TaskEvent) -> Iterator[Event]:
        where = {"device": task.device, "shard": str(task.shard), "worker": task.worker}
        on_device = task.name in self._plan._timed_on_device
        track = self._tracks[task.worker, task.device] if on_device else task.thread
        for step in task.steps:
            span = (step.node.name + NODE_SUFFIX, step.start_ns, step.end_ns)
            args = self._node_args(task, step) | where
            yield self._event("Node", task.worker, track, span, args)
        span = (task.name, task.start_ns, task.end_ns)
        yield self._event("Task", task.worker, task.thread, span, where)

    def _node_args(self, task: TaskEvent, step: StepEvent) -> dict[str, Any]:
        named = zip(step.node.inputs, step.inputs, strict=False)
        weights = sum(byte_count(s) for name, s in named if name not in self._plan._activations)
        kernel, kernel_reason = self._plan._kernels.of_step(step.node, task.device)
        return {
            "op_name": step.node.operator.name,
            "provider": provider_name(task.device),
            "node_index": str(step.node.position),
            "activation_size": str(sum(map(byte_count, step.inputs)) - weights),
            "parameter_size": str(weights),
            "output_size": str(sum(map(byte_count, step.outputs))),
            "thread_scheduling_stats": "",
            "input_type_shape": _type_shapes(step.inputs),
            "output_type_shape": _type_shapes(step.outputs),
            "origins": list(step.node.origins),
            "partition": task.name,
            "kernel": kernel,
            "kernel_reason": kernel_reason,
            "path": step.node.path,
            "parent": step.parent,
            "calls": str(step.calls),
        }

    def _event(self, category: str, worker: str, thread: int, span: Span, args: Event) -> Event:
        # Rounding both ends, not the length, keeps nested events nested.
        start, end = (max(0, ns - self._origin) // 1000 for ns in span[1:])
        where = {"cat": category, "pid": self._pids[worker], "tid": thread}
        return where | {"dur": end - start, "ts": start, "ph": "X", "name": span[0], "args": args}


def _type_shapes(specs: Specs) -> list[dict[str, list[int]]]:
    return [
        {onnx_name(spec.dtype): list(spec.static_shape or ())}
        for spec in specs
        if spec.dtype is not None
    ]
