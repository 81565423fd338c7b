"""Places and routes a pipeline on the wafer, in epochs of as many stages as fit at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from flowrt.backends.wse import placer
from flowrt.backends.wse.candidates import Workload, candidates
from flowrt.backends.wse.flows import Flow, epoch_flows, pipeline_flows
from flowrt.backends.wse.latency import by_price
from flowrt.backends.wse.layout import Grid, Layout, ceil_div
from flowrt.backends.wse.machine import Machine
from flowrt.backends.wse.routing import Link, OutOfColorsError, Rectangle, Route, Router
from flowrt.backends.wse.stages import Pipeline, Stage, make_pipeline
from flowrt.graph import Graph

# The cost of one hop of a wire with average traffic, in cycles of the slowest stage.
_WIRE_CYCLES = 0.05
# The load to allow for on the links out of a stage, in multiples of what it sends itself.
_LINK_MARGINS = (2, 4, 8)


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
    """With the resident operands of any other stages that take turns on these cores."""
    fewest_cores: int
    """In the smallest rectangle that could hold the same."""

    @property
    def resident_cells(self) -> int:
        """Of its weights, each counted once however many cores hold a copy."""
        operands = zip(self.inputs, self.stage.workload.streamed, strict=True)
        return sum(math.prod(x.given or x.shape) for x, streamed in operands if not streamed)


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

    @property
    def blocks(self) -> list[list[int]]:
        """The stages on each rectangle, in the order of their turns. Usually there is one."""
        blocks: dict[Rectangle, list[int]] = {}
        for index, site in self.sites.items():
            blocks.setdefault(site.rectangle, []).append(index)
        return list(blocks.values())

    @property
    def routes(self) -> list[list[Stream]]:
        """The streams on each route, likewise."""
        routes: dict[Route, list[Stream]] = {}
        for stream in self.streams:
            routes.setdefault(stream.route, []).append(stream)
        return list(routes.values())


@dataclass(frozen=True, eq=False)
class Arrangement:
    machine: Machine
    pipeline: Pipeline
    epochs: list[Epoch]

    @property
    def sites(self) -> list[Site]:
        return [site for epoch in self.epochs for site in epoch.sites.values()]


def arrange(graph: Graph, machine: Machine) -> Arrangement:
    """For the most samples a second. `graph` has the shapes of one sample."""
    pipeline = make_pipeline(graph, machine)
    flows = pipeline_flows(pipeline)
    blocks = [placer.Block(s.name, candidates(s.workload, machine).shapes) for s in pipeline.stages]
    epochs: list[Epoch] = []
    start = 0
    while start < len(blocks):
        count = placer.longest_prefix(blocks[start:], machine.profile.width, machine.profile.height)
        while True:
            members = range(start, start + count)
            inside = epoch_flows(flows, members)
            try:
                epochs.append(_streaming_epoch(pipeline, blocks, inside, members, machine))
                break
            except OutOfColorsError:
                # A stage on its own talks only to the host, so this ends.
                count = count * 2 // 3
        start += count
    return Arrangement(machine, pipeline, epochs)


def arrange_for_latency(graph: Graph, machine: Machine) -> Arrangement:
    """For one sample at a time, such as a decoder's token.

    That sample is in one layer at a time. So equal stages share a rectangle and take turns on it,
    which gives each of them the cores of all. A model that does not fit so is left to `arrange`.
    """
    pipeline = make_pipeline(graph, machine)
    equal: dict[Workload, list[int]] = {}
    for index, stage in enumerate(pipeline.stages):
        equal.setdefault(stage.workload, []).append(index)
    teams = {replace(workload, turns=len(stages)): stages for workload, stages in equal.items()}
    blocks = [
        placer.Block(pipeline.stages[stages[0]].name, by_price(candidates(w, machine), len(stages)))
        for w, stages in teams.items()
    ]
    try:
        placed = _place(blocks, [], machine)
        sites = {
            index: _site(pipeline.stages[index], workload, where, machine)
            for (workload, stages), where in zip(teams.items(), placed, strict=True)
            for index in stages
        }
        flows = epoch_flows(pipeline_flows(pipeline), range(len(sites)))
        epoch = _routed(dict(sorted(sites.items())), flows, machine)
    except (placer.DoesNotFit, OutOfColorsError):
        return arrange(graph, machine)
    return Arrangement(machine, pipeline, [epoch])


def _streaming_epoch(
    pipeline: Pipeline,
    blocks: Sequence[placer.Block],
    flows: Sequence[Flow],
    members: range,
    machine: Machine,
) -> Epoch:
    """If a link is slower than every kernel, the stages that send much get longer rectangles."""

    def epoch_of(offered: Sequence[placer.Block]) -> Epoch:
        placed = _place(offered, _wires(flows, members.start), machine)
        sites = {
            index: _site(pipeline.stages[index], pipeline.stages[index].workload, where, machine)
            for index, where in zip(members, placed, strict=True)
        }
        return _routed(sites, flows, machine)

    best = epoch_of([blocks[index] for index in members])
    sent = Counter[int | None]()
    for flow in flows:
        sent[flow.source] += machine.wavelets(flow.cells)
    for margin in _LINK_MARGINS:
        if best.busiest_link.wavelets <= _slowest(best.sites):
            break
        with suppress(OutOfColorsError):
            other = epoch_of([_sending(blocks[i], margin * sent[i]) for i in members])
            best = min(best, other, key=lambda e: max(_slowest(e.sites), e.busiest_link.wavelets))
    return best


def _sending(block: placer.Block, wavelets: int) -> placer.Block:
    """With no shape faster than its routes, which have a path for each core of its longer side."""
    shapes = [
        shape._replace(cycles=max(shape.cycles, ceil_div(wavelets, max(shape.width, shape.height))))
        for shape in block.shapes
    ]
    return block._replace(shapes=shapes)


def _place(
    blocks: Sequence[placer.Block], wires: Sequence[placer.Wire], machine: Machine
) -> Sequence[placer.PlacedBlock]:
    fabric, objective = machine.profile, placer.Objective(wire=_WIRE_CYCLES)
    # Annealing shortens wires a little, but on models it gains no speed over packed rows.
    return placer.place(blocks, wires, fabric.width, fabric.height, objective, effort=0).placed


def _routed(sites: dict[int, Site], flows: Sequence[Flow], machine: Machine) -> Epoch:
    """Stages that take turns on their cores take turns on their routes too."""
    # A link that is no busier than the slowest kernel costs no throughput.
    router = Router(machine.profile, _slowest(sites))
    laid: dict[Hashable, Route] = {}
    routes: dict[Flow, Route] = {}
    parallel = Counter[tuple[int | None, int | None]]()
    # The largest go first, while the links are free.
    for flow in sorted(flows, key=lambda flow: -flow.cells):
        ends = flow.source, flow.target
        parallel[ends] += 1
        key = *(None if end is None else sites[end].rectangle for end in ends), parallel[ends]
        if (key, flow.cells) in laid:
            routes[flow] = laid[key, flow.cells]
            router.repeat(routes[flow])
        else:
            routes[flow] = laid[key, flow.cells] = _route(router, flow, sites, machine)
    streams = [Stream(flow, routes[flow], _changes_layout(flow, sites)) for flow in flows]
    return Epoch(sites, streams, router.busiest_link())


def _slowest(sites: Mapping[int, Site]) -> int:
    """The most cycles that a sample spends on one rectangle, over all its turns."""
    busy = Counter[Rectangle]()
    for site in sites.values():
        busy[site.rectangle] += site.cycles
    return max(busy.values(), default=0)


def _wires(flows: Sequence[Flow], first: int) -> list[placer.Wire]:
    inner = [
        (flow.source - first, flow.target - first, flow.cells)
        for flow in flows
        if flow.source is not None and flow.target is not None
    ]
    total = sum(cells for _, _, cells in inner)
    return [placer.Wire(a, b, cells * len(inner) / total) for a, b, cells in inner]


def _site(stage: Stage, workload: Workload, where: placer.PlacedBlock, machine: Machine) -> Site:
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
        offered.fewest_cores,
    )


def _route(router: Router, flow: Flow, sites: Mapping[int, Site], machine: Machine) -> Route:
    ends = [sites[index].rectangle for index in (flow.source, flow.target) if index is not None]
    if flow.source is None:
        return router.from_host(ends[0], flow.cells)
    if flow.target is None:
        return router.to_host(ends[0], flow.cells)
    return router.connect(ends[0], ends[1], machine.wavelets(flow.cells))


def _changes_layout(flow: Flow, sites: Mapping[int, Site]) -> bool:
    if flow.source is None or flow.target is None or flow.value != flow.read_as:
        return True
    source, target = sites[flow.source], sites[flow.target]
    wanted = target.inputs[target.stage.inputs.index(flow.value)]
    held = source.output
    return (source.grid, held.groups, held.cuts) != (target.grid, wanted.groups, wanted.cuts)
