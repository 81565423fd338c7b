"""`enable_profiling`: keep every run's timings until `end_profiling` writes them."""

import time
from collections.abc import Sequence
from datetime import datetime

from flowrt.observe.plan import Plan
from flowrt.observe.trace import Trace
from flowrt.observe.traces import trace_file
from flowrt.schedule.timeline import Timeline
from flowrt_kernels.locks import ForkSafeLock


class Profiler:
    def __init__(self, file_prefix: str, started_ns: int, loaded_ns: int) -> None:
        now = time.perf_counter_ns()
        self.wall_start_ns = time.time_ns() - (now - started_ns)
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")[:-3]
        self._path = f"{file_prefix}_{stamp}.json"
        self._setup = [
            ("model_loading_uri", started_ns, loaded_ns),
            ("session_initialization", loaded_ns, now),
        ]
        self._lock = ForkSafeLock()
        self._runs: list[Timeline] = []
        self._events = 0
        self._runs_left_out = 0

    def add(self, run: Timeline) -> None:
        """Once the trace is full, runs are only counted, so a server does not fill its memory."""
        with self._lock:
            if self._events < trace_file.MOST_EVENTS:
                self._runs.append(run)
                self._events += trace_file.event_count(run)
            else:
                self._runs_left_out += 1

    def save(self, plan: Plan) -> str:
        with self._lock:
            trace = trace_of(self._runs, plan)
        trace_file.write(self._path, trace._runs, trace.plan, self._setup, self._runs_left_out)
        return self._path


def trace_of(runs: Sequence[Timeline], plan: Plan) -> Trace:
    """A trace of runs that may differ in shape. Its plan is for the shapes of the median one."""
    trace = Trace(runs, plan)
    if not runs:
        return trace
    return Trace(trace._runs, plan._for_shapes(_fed_shapes(trace._typical_run, plan)))


def _fed_shapes(run: Timeline, plan: Plan) -> dict[str, tuple[int, ...]]:
    """The input shapes of a run, so that a simulated device's time is modelled at those."""
    fed = set(plan._tasks.graph.inputs)
    return {
        name: spec.static_shape
        for task in run.tasks
        if not task.shard
        for step in task.steps
        for name, spec in zip(step.node.inputs, step.inputs, strict=False)
        if name in fed and spec.static_shape is not None
    }
