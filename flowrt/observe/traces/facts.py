"""A trace's summary in words, for the terminal and the report alike."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_flops, format_rate, format_seconds
from flowrt.observe.traces.machine import Machine
from flowrt.observe.traces.measurements import Measurements
from flowrt.observe.traces.modelled import Forecast, total_of
from flowrt.observe.traces.nesting import own_times
from flowrt.partition.totals import format_figure

_NOISY_SPREAD = 0.1
_NOISY_STEPS = 0.15
_FEWEST_RUNS = 3


class Fact(NamedTuple):
    label: str
    figure: str
    note: str


def describe_run(trace: Measurements) -> list[Fact]:
    """On a simulated device, what is modelled comes first."""
    summary, forecast, roofline = trace._summary, trace._forecast, trace.roofline()
    run = format_seconds(summary["seconds"])
    extremes = " to ".join(format_seconds(summary[f"{e}_seconds"]) for e in ("fastest", "slowest"))
    runs = f"median of {summary['runs']:,}; {extremes}"
    if forecast:
        simulation = Fact("Simulator's time", run, f"the host's, not {forecast.device}'s; {runs}")
        return [*_modelled(forecast), simulation, *_memory_and_shards(summary)]
    rate = format_rate(summary["flops"] / summary["seconds"], "FLOP")
    facts = [Fact("Run", run, f"{runs}; {rate}"), *_times(summary), *_memory_and_shards(summary)]
    if roofline and (seconds := sum(trace._timings.nodes[k].seconds for k in roofline.bounds)):
        share = sum(bound.seconds for bound in roofline.bounds.values()) / seconds
        near = Fact("Of the limit", f"{share:.0%}", "set by arithmetic or bytes")
        facts += [near, *_machine(roofline.machine)]
    return facts


def describe_placement(trace: Measurements) -> list[tuple[str, list[str]]]:
    """Titles with their lines: one total for a simulated device, or else each partition's own."""
    floorplans = trace.plan.floorplans
    if len(floorplans) > 1 and (total := total_of(trace.plan)):
        return [(f"On {trace.plan._simulated_name}, as modelled", total.lines())]
    return [(f"{name}, as modelled", floor.lines()) for name, floor in floorplans.items()]


def noise_warning(trace: Measurements) -> str:
    """Why the timings should not be trusted, or ""."""
    summary = trace._summary
    if trace._forecast:  # What matters there is modelled.
        return ""
    if summary["runs"] < _FEWEST_RUNS:
        return (
            f"{counted(summary['runs'], 'run')} cannot show how noisy the timings are. Time more."
        )
    if evidence := next(_signs_of_noise(trace), ""):
        return (
            f"These timings are noisy: {evidence}. Unless the runs' inputs differ, something else "
            "is using the machine. Stop it, or time more runs."
        )
    return ""


def _signs_of_noise(trace: Measurements) -> Iterator[str]:
    if (spread := trace._summary["spread"]) > _NOISY_SPREAD:
        yield f"the runs spread by ±{spread:.0%}"
    timings = trace._timings
    if (spread := sum(row.share * row.spread for row in timings.nodes.values())) > _NOISY_STEPS:
        yield f"the steps' times spread by ±{spread:.0%}"
    # Interruptions that hit other steps in each run slow every run alike, and no step's median.
    spent = sum(sum(own_times(task.steps)) for task in trace._typical_run.tasks) / 1e9
    if timings.seconds and (excess := spent / timings.seconds - 1) > _NOISY_SPREAD:
        yield f"the steps of the median run took {excess:.0%} longer than they usually do"


def _modelled(forecast: Forecast) -> list[Fact]:
    latency = format_seconds(forecast.latency_seconds)
    limit = f"{forecast.limit_kind}, {format_seconds(forecast.limit_seconds)} a sample"
    facts = [
        Fact("Modelled latency", latency, f"of one sample on {forecast.device}"),
        Fact("Modelled bottleneck", forecast.limit_name, limit),
    ]
    if rate := forecast.samples_per_second:
        facts.append(Fact("Modelled throughput", format_figure(rate), "samples a second"))
    return facts


def _times(summary: Mapping[str, Any]) -> list[Fact]:
    def time(key: str) -> str:
        return format_seconds(summary[key])

    def share(key: str, whole: str = "seconds") -> str:
        return f"{summary[key] / summary[whole] if summary[whole] else 0:.1%}"

    shards = summary["sharding"]["count"]
    summed = f"summed over {shards} shards, not wall time; " * (shards > 1)
    slow = f"{counted(summary['slow_kernel_nodes'], 'step')}; "
    slow += f"{share('slow_kernel_seconds', 'node_seconds')} of the nodes' time"
    path = counted(len(summary["critical_path"]), "step") + " of one shard" * (shards > 1)
    overheads = {
        "Scheduling overhead": "scheduling_seconds",
        "Between nodes": "between_nodes_seconds",
    }
    return [
        Fact("Nodes", time("node_seconds"), summed + format_flops(summary["flops"])),
        Fact("Slow kernels", time("slow_kernel_seconds"), summed + slow),
        *(Fact(label, time(key), f"{share(key)} of a run") for label, key in overheads.items()),
        Fact("Critical path", time("critical_path_seconds"), path),
        Fact("Parallelism", f"{summary['parallelism']:.2f}", "nodes / critical path"),
    ]


def _memory_and_shards(summary: Mapping[str, Any]) -> list[Fact]:
    memory = f"of tensors; weights {format_bytes(summary['weight_bytes'])}"
    if summary["peak_process_bytes"]:
        memory += f"; process {format_bytes(summary['peak_process_bytes'])}"
    return [
        Fact("Peak memory", format_bytes(summary["peak_tensor_bytes"]), memory),
        Fact("Shards", str(summary["sharding"]["count"]), summary["sharding"]["reason"]),
    ]


def _machine(machine: Machine) -> list[Fact]:
    peaks = {dtype: format_rate(rate, "FLOP") for dtype, rate in machine.flops_per_second.items()}
    measured = f"measured on {counted(machine.threads, 'thread')}"
    narrow = "; ".join(f"{dtype} {peak}" for dtype, peak in peaks.items() if dtype != "float32")
    cache = f"{measured}; cache {format_rate(machine.cache_bytes_per_second, 'B')}"
    return [
        Fact("Processor", counted(machine.cores, "core"), machine.processor),
        Fact("Arithmetic peak", peaks["float32"], f"float32, {measured}; {narrow}"),
        Fact("Memory bandwidth", format_rate(machine.memory_bytes_per_second, "B"), cache),
    ]
