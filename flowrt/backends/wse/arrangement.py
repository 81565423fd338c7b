"""Places and routes a pipeline on the wafer, in epochs of as many stages as fit at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowrt.backends.wse import placer
from flowrt.backends.wse.candidates import candidates
from flowrt.backends.wse.layout import Grid, Layout
from flowrt.backends.wse.machine import Machine
from flowrt.backends.wse.routing import Link, OutOfColorsError, Rectangle, Route, Router
from flowrt.backends.wse.stages import Pipeline, Stage, make_pipeline
from flowrt.graph import Graph

# The cost of one hop of a wire with average traffic, in cycles of the slowest stage.
_WIRE_CYCLES = 0.05


@dataclass(frozen=True, eq=False)
class Site:
    """A stage on its cores. The simulation reads the layouts from here."""

    stage: Stage
    rectangle: Rectangle
    grid: Grid
    inputs: tuple[Layout, ...]
    output: Layout
    cycles: int
    core_bytes: int


class Flow(NamedTuple):
    """The cells of a value that one stage needs from another. None is the host."""

    value: str
    source: int | None
    target: int | None
    cells: int
    read_as: str
    """The target's name for them, which differs if moves lie between."""


class Stream(NamedTuple):
    flow: Flow
    route: Route
    relayout: bool
    """Whether cells change places, as opposed to each tile going whole to its counterpart."""


@dataclass(frozen=True, eq=False)
class Epoch:
    """Stages that are on the wafer together. What passes between epochs waits on the host."""

    sites: dict[int, Site]
    """By the stage's index in the pipeline."""
    streams: list[Stream]
    busiest_link: Link


@dataclass(frozen=True, eq=False)
class Arrangement:
    machine: Machine
    pipeline: Pipeline
    epochs: list[Epoch]

    @property
    def sites(self) -> list[Site]:
        return [site for epoch in self.epochs for site in epoch.sites.values()]


def arrange(graph: Graph, machine: Machine) -> Arrangement:
    """`graph` has the shapes of one sample."""
    pipeline = make_pipeline(graph, machine)
    flows = _flows(pipeline)
    blocks = [placer.Block(s.name, candidates(s.workload, machine).shapes) for s in pipeline.stages]
    epochs: list[Epoch] = []
    start = 0
    while start < len(blocks):
        count = placer.longest_prefix(blocks[start:], machine.profile.width, machine.profile.height)
        while True:
            members = range(start, start + count)
            try:
                epochs.append(_epoch(pipeline, blocks, _within(flows, members), members, machine))
                break
            except OutOfColorsError:
                # A stage on its own talks only to the host, so this ends.
                count = count * 2 // 3
        start += count
    return Arrangement(machine, pipeline, epochs)


def _flows(pipeline: Pipeline) -> list[Flow]:
    readers: list[tuple[int | None, Sequence[str]]] = [
        *enumerate(stage.inputs for stage in pipeline.stages),
        (None, pipeline.graph.outputs),
    ]
    flows = []
    for target, values in readers:
        for value in dict.fromkeys(values):
            for origin in pipeline.origins[value]:
                cells = min(math.prod(pipeline.shape(name)) for name in (origin, value))
                flows.append(Flow(origin, pipeline.writers.get(origin), target, cells, value))
    return [flow for flow in flows if flow.cells]


def _within(flows: Sequence[Flow], members: range) -> list[Flow]:
    """One epoch's flows. A value goes to the host once, however many later stages read it."""
    entering, leaving = [], dict[str, Flow]()
    for flow in flows:
        source = flow.source if flow.source in members else None
        if flow.target in members:
            entering.append(flow._replace(source=source))
        elif source is not None:
            known = leaving.get(flow.value, flow)
            leaving[flow.value] = flow._replace(target=None, cells=max(flow.cells, known.cells))
    return [*entering, *leaving.values()]


def _epoch(
    pipeline: Pipeline,
    blocks: Sequence[placer.Block],
    flows: Sequence[Flow],
    members: range,
    machine: Machine,
) -> Epoch:
    placement = placer.place(
        blocks[members.start : members.stop],
        _wires(flows, members.start),
        machine.profile.width,
        machine.profile.height,
        placer.Objective(wire=_WIRE_CYCLES),
        # Annealing shortens wires a little, but on models it gains no speed over packed rows.
        effort=0,
    )
    placed = zip(members, placement.placed, strict=True)
    sites = {index: _site(pipeline.stages[index], where, machine) for index, where in placed}
    router = Router(machine.profile)
    # The largest go first, while the links are free.
    by_size = sorted(flows, key=lambda flow: -flow.cells)
    routes = {flow: _route(router, flow, sites, machine) for flow in by_size}
    streams = [Stream(flow, routes[flow], _changes_layout(flow, sites)) for flow in flows]
    return Epoch(sites, streams, router.busiest_link())


def _wires(flows: Sequence[Flow], first: int) -> list[placer.Wire]:
    inner = [
        (flow.source - first, flow.target - first, flow.cells)
        for flow in flows
        if flow.source is not None and flow.target is not None
    ]
    total = sum(cells for _, _, cells in inner)
    return [placer.Wire(a, b, cells * len(inner) / total) for a, b, cells in inner]


def _site(stage: Stage, where: placer.PlacedBlock, machine: Machine) -> Site:
    workload = stage.workload
    offered = candidates(workload, machine)
    grid = offered.grid(where.shape)
    return Site(
        stage,
        Rectangle(where.x, where.y, where.width, where.height),
        grid,
        tuple(workload.layouts(grid)),
        workload.kernel.output(grid),
        int(offered.shapes[where.shape].cycles),
        int(workload.core_bytes(grid, machine)),
    )


def _route(router: Router, flow: Flow, sites: dict[int, Site], machine: Machine) -> Route:
    ends = [sites[index].rectangle for index in (flow.source, flow.target) if index is not None]
    if flow.source is None:
        return router.from_host(ends[0], flow.cells)
    if flow.target is None:
        return router.to_host(ends[0], flow.cells)
    return router.connect(ends[0], ends[1], machine.wavelets(flow.cells))


def _changes_layout(flow: Flow, sites: dict[int, Site]) -> bool:
    if flow.source is None or flow.target is None or flow.value != flow.read_as:
        return True
    source, target = sites[flow.source], sites[flow.target]
    wanted = target.inputs[target.stage.inputs.index(flow.value)]
    held = source.output
    return (source.grid, held.groups, held.cuts) != (target.grid, wanted.groups, wanted.cuts)
