"""The cycle model of a whole arrangement. Every time here is modelled; none is measured.

Samples stream through an epoch at the pace of its slowest part: a stage, a link or the host.
The first sample takes as long as the critical path.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from flowrt.backends.wse.arrangement import Arrangement, Epoch, Stream
from flowrt.backends.wse.flows import Flow
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.locks import cached_property


class Bottleneck(NamedTuple):
    kind: str
    """One of "kernel", "link" and "host I/O"."""
    name: str
    seconds: float
    """How long each sample occupies it."""
    stages: tuple[int, ...] = ()
    """The stages that it is, or that send or receive through it."""


RELOADS = "reloads"


class EpochTiming(NamedTuple):
    load: float
    """Seconds to set up the epoch's code, routes and weights."""
    starts: dict[int, float]
    """When each stage starts the first sample, in seconds after the load."""
    latency: float
    bottleneck: Bottleneck
    critical_path: list[int]
    """The stages that the latency waits for, in order."""


@dataclass(frozen=True)
class Timing:
    arrangement: Arrangement
    samples: int
    shared: bool = False
    """Other partitions use the wafer too, so even a single epoch cannot stay on it."""

    @cached_property
    def epochs(self) -> list[EpochTiming]:
        return [_time_epoch(epoch, self.arrangement.machine) for epoch in self.arrangement.epochs]

    @property
    def reloads(self) -> bool:
        return self.shared or len(self.epochs) > 1

    @property
    def reload_seconds(self) -> float:
        """In each run. All of a run's samples pass through an epoch before the next is loaded."""
        return sum(epoch.load for epoch in self.epochs) if self.reloads else 0.0

    @property
    def latency(self) -> float:
        """For a run of one sample."""
        return self.reload_seconds + sum(epoch.latency for epoch in self.epochs)

    @property
    def interval(self) -> float:
        """What each further sample adds to a run."""
        return sum(epoch.bottleneck.seconds for epoch in self.epochs)

    @property
    def seconds(self) -> float:
        return self.latency + (self.samples - 1) * self.interval

    @property
    def seconds_per_sample(self) -> float:
        """In the steady state. Without reloads, consecutive runs overlap in the pipeline."""
        return self.seconds / self.samples if self.reloads else self.interval

    @property
    def bottleneck(self) -> Bottleneck:
        found = [epoch.bottleneck for epoch in self.epochs]
        found.append(Bottleneck("host I/O", RELOADS, self.reload_seconds / self.samples))
        return max(found, key=lambda limit: limit.seconds)

    @property
    def utilization(self) -> float:
        """The share of the whole wafer's multiply-add rate that is used."""
        work = sum(site.stage.workload.kernel.multiply_adds for site in self.arrangement.sites)
        available = self.seconds_per_sample * self.arrangement.machine.multiply_adds_per_second
        return work / available if work else 0.0

    def first_sample_starts(self) -> dict[int, float]:
        """When each stage starts the first sample, in seconds from the run's start."""
        starts: dict[int, float] = {}
        elapsed = 0.0
        for epoch in self.epochs:
            elapsed += epoch.load if self.reloads else 0.0
            starts |= {index: elapsed + start for index, start in epoch.starts.items()}
            elapsed += epoch.latency + (self.samples - 1) * epoch.bottleneck.seconds
        return starts


def _time_epoch(epoch: Epoch, machine: Machine) -> EpochTiming:
    profile = machine.profile
    starts = dict.fromkeys(epoch.sites, 0.0)
    waits_for: dict[int | None, int | None] = {}
    turn_before = {b: a for block in epoch.blocks for a, b in pairwise(block)}
    host_busy = {"inputs": 0.0, "outputs": 0.0}
    latency = 0.0

    def end(index: int) -> float:
        return starts[index] + epoch.sites[index].cycles / profile.clock_hz

    def wait(target: int, source: int | None, until: float) -> None:
        if until > starts[target]:
            starts[target], waits_for[target] = until, source

    # Streams are in the order of their targets, so a source's start is final when it is read.
    for stream in epoch.streams:
        source, target = stream.flow.source, stream.flow.target
        route = stream.route
        flight = (route.peak_wavelets + route.hops * profile.hop_cycles) / profile.clock_hz
        if source is None:
            host_busy["inputs"] += _host_seconds(stream, machine)
            arrival = profile.host_latency_seconds + host_busy["inputs"] + flight
        else:
            arrival = end(source) + flight
        if target is None:
            host_busy["outputs"] += _host_seconds(stream, machine)
            if arrival > latency:
                waits_for[None] = source
            latency = max(latency, arrival) + _host_seconds(stream, machine)
        else:
            wait(target, source, arrival)
            if target in turn_before:
                wait(target, turn_before[target], end(turn_before[target]))
    path: list[int] = []
    while (earlier := waits_for.get(path[-1] if path else None)) is not None:
        path.append(earlier)
    latency += profile.host_latency_seconds
    slowest = max(_limits(epoch, host_busy, machine), key=lambda limit: limit.seconds)
    return EpochTiming(_load_seconds(epoch, machine), starts, latency, slowest, path[::-1])


def _host_seconds(stream: Stream, machine: Machine) -> float:
    return machine.profile.host_seconds(stream.flow.cells * WAVELET_BYTES, len(stream.route.paths))


def _limits(epoch: Epoch, host_busy: dict[str, float], machine: Machine) -> Iterator[Bottleneck]:
    clock, link = machine.profile.clock_hz, epoch.busiest_link
    for block in epoch.blocks:
        cycles = sum(epoch.sites[index].cycles for index in block)
        yield Bottleneck("kernel", epoch.sites[block[0]].stage.name, cycles / clock, tuple(block))
    flows = [stream.flow for stream in epoch.streams]
    through = {
        "inputs": [flow for flow in flows if flow.source is None],
        "outputs": [flow for flow in flows if flow.target is None],
    }
    for name, seconds in host_busy.items():
        yield Bottleneck("host I/O", name, seconds, _ends(through[name]))
    crossing = [stream.flow for stream in epoch.streams if stream.route.uses(link)]
    yield Bottleneck("link", str(link), link.wavelets / clock, _ends(crossing))


def _ends(flows: list[Flow]) -> tuple[int, ...]:
    return tuple(sorted({end for f in flows for end in (f.source, f.target) if end is not None}))


def _load_seconds(epoch: Epoch, machine: Machine) -> float:
    """A weight crosses the host's link once, packed, and is copied to its cores on the wafer."""
    cells, profile = sum(site.resident_cells for site in epoch.sites.values()), machine.profile
    return profile.reload_seconds + profile.host_seconds(cells * machine.dtype.itemsize)
