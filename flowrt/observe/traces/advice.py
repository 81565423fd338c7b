"""What would save most in a profiled run: each finding, its evidence and the option to try."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flowrt.device.backend import device_kind
from flowrt.device.description import NUMPY
from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_seconds
from flowrt.observe.traces.bounds import between_tasks
from flowrt.observe.traces.measurements import Measurements
from flowrt.observe.traces.modelled import Forecast
from flowrt.observe.traces.roofline import weight_shapes
from flowrt.observe.traces.timings import NodeTime
from flowrt.schedule.costs import Load, numpy_slowdown
from flowrt.schedule.timeline import StepEvent
from flowrt_kernels.cores import available_cores

_MOST_ADVICE = 4
_LEAST_SHARE = 0.03
# The overhead of a lone task is partly that of tracing, so it must be large to count.
_LARGE_OVERHEAD = 0.25
# In a shorter run, waking threads costs what they save.
_LEAST_TO_SHARE = 2e-4
_MOST_NAMED = 3
# `options.precision` leaves smaller weights as they are.
_LEAST_WEIGHTS = 2**14
_NOT_SEPARATE = "the rows are not proven separate"


@dataclass(frozen=True)
class Advice:
    title: str
    evidence: str
    option: str
    """What to try."""
    seconds: float | None = None
    """An estimate of the most that it could save in a run. None where the times are modelled."""
    nodes: tuple[str, ...] = ()
    """The names of the steps concerned, slowest first."""

    @property
    def saving(self) -> str:
        return "" if self.seconds is None else f"up to {format_seconds(self.seconds)}"


def advise(trace: Measurements) -> list[Advice]:
    if trace._forecast:  # The host's times there are mostly the simulator's.
        return [_modelled_limit(trace._forecast)]
    run = _Run(trace)
    checks = [_numpy, _rewrites, _precision, _transfers, _overhead]
    checks += [_unused_cores, _whole_batch, _idle_workers]
    found = [advice for check in checks for advice in check(run)]
    found = [advice for advice in found if (advice.seconds or 0) >= _LEAST_SHARE * trace.seconds]
    return sorted(found, key=lambda advice: -(advice.seconds or 0))[:_MOST_ADVICE]


class _Run:
    """What the checks ask of a trace."""

    def __init__(self, trace: Measurements) -> None:
        self.trace, self.plan, self.summary = trace, trace.plan, trace._summary
        self.settings, self.rows = trace.plan._settings, trace.node_times()
        self.tasks = trace._typical_run.tasks
        self.workers = {task.worker for task in self.tasks} - {""}
        self.threads = max((task.threads for task in self.tasks), default=1)
        """Of one task."""
        self.between_tasks = between_tasks(trace._typical_run)
        parents = {row.parent for row in self.rows}
        on_cpu = (row for row in self.rows if device_kind(row.device) == "cpu")
        self.on_cpu = [row for row in on_cpu if row.op != "Transfer" and row.name not in parents]

    def step(self, row: NodeTime) -> StepEvent:
        return self.trace._timings.events[row.partition, row.name][1]

    def wall(self, seconds: float) -> float:
        """What steps' seconds come to in a run, since shards and branches overlap."""
        return seconds * self.trace.seconds / max(self.trace.seconds, self.summary["node_seconds"])

    def serial(self) -> list[NodeTime]:
        """The steps that use one thread. NumPy hands only products to BLAS."""
        in_numpy = (row for row in self.on_cpu if row.kernel == NUMPY)
        return [row for row in in_numpy if self.step(row).node.operator.kind != "product"]

    def load(self) -> Load:
        """The CPU's work, as the scheduler's cost model sees it."""
        single = _seconds(self.serial())
        threaded = (_seconds(self.on_cpu) - single) / Load(threaded=1).seconds(self.threads)
        return Load(threaded, single)


def _modelled_limit(forecast: Forecast) -> Advice:
    return Advice(
        f"The bottleneck on {forecast.device}: {forecast.limit_kind}, {forecast.limit_name}",
        f"It takes a modelled {format_seconds(forecast.limit_seconds)} for each sample, so "
        "samples cannot follow one another faster.",
        forecast.remedy,
        nodes=forecast.limit_nodes,
    )


def _numpy(run: _Run) -> Iterator[Advice]:
    """Views and arithmetic on sizes are as quick in NumPy, unless it runs everything."""
    rows = [row for row in run.on_cpu if row.kernel == NUMPY]
    if run.settings.kernels != NUMPY:
        rows = [row for row in rows if run.step(row).node.operator.kind not in ("view", "shape")]
    if not rows:
        return
    by_reason = defaultdict(list)
    for row in rows:
        by_reason[row.kernel_reason].append(row)
    reason, most = max(by_reason.items(), key=lambda item: _seconds(item[1]))
    if run.settings.kernels == NUMPY:
        option = 'Set options.kernels = "vector".'
    elif any(spec.dtype == "float64" for spec in run.step(most[0]).inputs):
        option = "Export the model in float32."
    else:
        option = "Export these in a form that has a vector kernel. `flowrt plan` gives each reason."
    evidence = f"They take {_time(rows)}. {_operators(most)}: {reason}."
    saved = sum(row.seconds * (1 - 1 / numpy_slowdown(run.step(row).node)) for row in rows)
    title = f"{counted(len(rows), 'step')} in NumPy"
    yield Advice(title, evidence, option, run.wall(saved), _names(rows))


def _rewrites(run: _Run) -> Iterator[Advice]:
    if not run.settings.optimize:
        rows = [row for row in run.on_cpu if run.step(row).node.operator.kind != "product"]
        evidence = f"Steps other than products take {_time(rows)}, and rewrites fuse many of them."
        option = "Leave options.graph_optimization_level at its default."
        yield Advice("Rewrites are off", evidence, option, run.wall(_seconds(rows)), _names(rows))


def _unused_cores(run: _Run) -> Iterator[Advice]:
    cores, used = available_cores(), run.threads * run.plan.sharding.count
    if used < cores and not run.workers and run.summary["seconds"] > _LEAST_TO_SHARE:
        load = run.load()
        yield Advice(
            f"{counted(cores - used, 'core')} idle",
            f"The run had {counted(used, 'thread')}, and this process may use {cores} cores.",
            f"Set options.num_threads = {cores}, unless other work needs them.",
            run.wall(load.seconds(run.threads) - load.seconds(run.threads * cores // used)),
        )


def _whole_batch(run: _Run) -> Iterator[Advice]:
    """Shards would keep the threads, or a cluster's other workers, busy."""
    sharding, graph = run.plan.sharding, run.plan._tasks.graph
    if sharding.count > 1:
        return
    load, serial = run.load(), run.serial()
    saved = load.seconds(run.threads) - load.total / run.threads
    waiting = f"{counted(len(serial), 'step')} on one of {run.threads} threads"
    idle = f"It spends {_time(serial)} in {waiting}." if serial and run.threads > 1 else ""
    lengths = [(run.plan._spec(name).static_shape or (1,))[0] for name in graph.inputs]
    is_batch = max(lengths, default=1) > 1
    if is_batch and sharding.reason.startswith(_NOT_SEPARATE):
        yield Advice(
            "The batch could not be split",
            f"It runs whole, because {sharding.reason}. {idle}".strip(),
            "Export the model without that, or split the batch yourself for session.map.",
            max(saved, run.trace.seconds / 2 if run.workers else 0),
            _names(serial),
        )
    elif idle:
        option = f"Set options.shards = {run.threads}."
        if not is_batch:
            option = "Run a larger batch, or several calls at once."
        waited = _seconds(serial) * (1 - 1 / run.threads)
        yield Advice("Idle threads", idle, option, waited, _names(serial))


def _idle_workers(run: _Run) -> Iterator[Advice]:
    if (count := len(run.workers)) > 1:
        working = sum(task.end_ns - task.start_ns for task in run.tasks) / 1e9 / count
        waiting = run.trace.seconds - run.summary["scheduling_seconds"] - working
        yield Advice(
            "Workers wait for each other",
            f"Each of {count} workers is busy for {working / run.trace.seconds:.0%} of the run.",
            f"Keep several batches under way with session.map, or raise options.shards above "
            f"{run.plan.sharding.count}.",
            waiting,
        )


def _transfers(run: _Run) -> Iterator[Advice]:
    if moves := [row for row in run.rows if row.op == "Transfer"]:
        evidence = f"They move {format_bytes(sum(row.bytes for row in moves))}. They take "
        evidence += f"{format_seconds(_seconds(moves))}, and the gaps between tasks "
        evidence += f"{format_seconds(run.between_tasks)}."
        option = "Lower options.stages."
        if run.settings.stages == 1:
            option = "Keep neighbouring nodes on one device with options.placement."
        saved = run.between_tasks + run.wall(_seconds(moves))
        yield Advice(counted(len(moves), "transfer"), evidence, option, saved, _names(moves))


def _overhead(run: _Run) -> Iterator[Advice]:
    outside = run.summary["scheduling_seconds"]
    if len(run.tasks) > 1 or run.workers or outside > _LARGE_OVERHEAD * run.trace.seconds:
        option = "Run a larger batch in each call"
        option += ", or keep several under way with session.map." if run.workers else "."
        yield Advice(
            "The tasks are small for their overhead",
            f"No task runs for {format_seconds(outside)} of {format_seconds(run.trace.seconds)}.",
            option,
            outside,
        )


def _precision(run: _Run) -> Iterator[Advice]:
    roofline = run.trace.roofline()
    if roofline is None or run.settings.precision != "float32" or run.settings.kernels == NUMPY:
        return
    peaks, choices = roofline.machine.flops_per_second, []
    weights = {row: weight_shapes(run.step(row), run.plan) for row in run.on_cpu}
    for dtype, narrowing, most_rank in (("int8", 4, 2), ("bfloat16", 2, 4)):
        rows = [
            row
            for row, shapes in weights.items()
            if any(len(s) <= most_rank and math.prod(s) >= _LEAST_WEIGHTS for s in shapes)
        ]
        if not rows or dtype not in peaks:
            continue
        gain = min(narrowing, peaks[dtype] / peaks["float32"])
        waiting = [r for r in rows if (b := roofline.bound(r)) and b.limit != "arithmetic"]
        reading = _seconds(waiting)
        evidence = f"Products by float32 weights take {_time(rows)}. "
        if 2 * reading > _seconds(rows):
            evidence += (
                f"Most of that is for reading them, and {dtype} has 1/{narrowing} the bytes."
            )
        else:
            evidence += f"This processor multiplies {dtype} {gain:.1f} times as fast."
        option = f'Set options.precision = "{dtype}". '
        option += f"`flowrt verify --precision {dtype}` shows the loss of accuracy."
        saved = reading * (1 - 1 / narrowing) + (_seconds(rows) - reading) * (1 - 1 / gain)
        title = f"Multiply in {dtype}"
        choices.append(Advice(title, evidence, option, run.wall(saved), _names(rows)))
    if choices:
        yield max(choices, key=lambda advice: advice.seconds or 0)


def _seconds(rows: Sequence[NodeTime]) -> float:
    return sum(row.seconds for row in rows)


def _time(rows: Sequence[NodeTime]) -> str:
    return f"{format_seconds(_seconds(rows))} ({sum(r.share for r in rows):.0%} of the nodes' time)"


def _names(rows: Sequence[NodeTime]) -> tuple[str, ...]:
    return tuple(row.name for row in rows)


def _operators(rows: Sequence[NodeTime]) -> str:
    ops = [*dict.fromkeys(row.op for row in rows)]
    return ", ".join(ops[:_MOST_NAMED]) + " and others" * (len(ops) > _MOST_NAMED)
