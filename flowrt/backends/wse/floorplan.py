"""A wafer partition as users see it: where each kernel lies, and how fast it is modelled to be."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flowrt.backends.wse import floorplan_picture
from flowrt.backends.wse.arrangement import Epoch, Site, Stream
from flowrt.backends.wse.checker_input import check_arrangement
from flowrt.backends.wse.lowering import is_routed
from flowrt.backends.wse.timing import RELOADS, Bottleneck, Timing
from flowrt.device.simulated import Span
from flowrt.display import drawing
from flowrt.display.names import counted
from flowrt.display.units import format_seconds
from flowrt.graph import Node
from flowrt.partition.totals import format_figure, memory_line


class WaferFloorplan:
    """One wafer partition at one set of sizes. All its times are modelled, not measured."""

    def __init__(self, timing: Timing, names: Mapping[Node, str]) -> None:
        self._timing = timing
        self._arrangement = timing.arrangement
        self._profile = timing.arrangement.machine.profile
        self._names = names

    def summary(self) -> dict[str, Any]:
        """The figures, placements and routes, as plain data for JSON."""
        epochs = list(enumerate(self._arrangement.epochs))
        moves = (node for nodes in self._arrangement.pipeline.moves.values() for node in nodes)
        return self._figures() | {
            "empty_nodes": [self._name(node) for node in moves if not is_routed(node)],
            "limits": [self._limit(epoch.bottleneck) for epoch in self._timing.epochs],
            "placements": [
                self._block(n, [epoch.sites[index] for index in block])
                for n, epoch in epochs
                for block in epoch.blocks
            ],
            "routes": [self._stream(n, e, streams[0]) for n, e in epochs for streams in e.routes],
            "busiest_links": [epoch.busiest_link._asdict() for _, epoch in epochs],
            "constants": {
                name: {"value": getattr(self._profile, name), **evidence._asdict()}
                for name, evidence in self._profile.evidence.items()
            },
        }

    def lines(self) -> list[str]:
        """The main figures, as text."""
        figures = self._figures()
        epochs = figures["epochs"]
        fabric = f"{figures['device']}, {figures['width']} x {figures['height']} cores"
        return [
            f"{fabric}, {figures['dtype']}: {counted(figures['kernels'], 'kernel')} in "
            f"{counted(epochs, 'epoch')}, on {'up to ' * (epochs > 1)}"
            f"{counted(figures['cores_used'], 'core')} ({figures['occupancy']:.1%})",
            memory_line(figures),
            *self._speed_lines(figures),
        ]

    def spans(self) -> list[Span]:
        """A kernel's time goes to its first node, and none to the others or to moves."""
        starts, moves = self._timing.first_sample_starts(), self._arrangement.pipeline.moves
        spans = [Span(self._name(n), self._name(n), 0, 0.0, 0.0) for n in moves.get(-1, ())]
        for number, epoch in enumerate(self._arrangement.epochs):
            for index, site in epoch.sites.items():
                first, *rest = map(self._name, [*site.stage.nodes, *moves.get(index, ())])
                start, duration = starts[index], site.cycles / self._profile.clock_hz
                spans.append(Span(first, first, number, start, duration))
                spans += [Span(name, first, number, start + duration, 0.0) for name in rest]
        return spans

    def check(self) -> None:
        """Have the independent checker look at every epoch. It raises if it finds a fault."""
        check_arrangement(self._arrangement)

    def svg(self, *, caption: bool = True) -> str:
        return drawing.to_svg(self._scene(caption))

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as .svg, .png or .pdf."""
        drawing.save(self._scene(), path)

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return f"<Floorplan on {self.lines()[0]}>"

    def _scene(self, caption: bool = True) -> drawing.Scene:
        return floorplan_picture.compose(self.summary(), self.lines() if caption else ())

    def _name(self, node: Node) -> str:
        return self._names.get(node, node.name)

    def _speed_lines(self, figures: Mapping[str, Any]) -> list[str]:
        limit = figures["bottleneck"]
        reloads = f", of which {format_seconds(figures['reload_seconds'])} reloading"
        runs = f", in runs of {figures['samples']}"
        return [
            f"Modelled latency:     {format_seconds(figures['latency_seconds'])}"
            + reloads * self._timing.reloads,
            f"Modelled throughput:  {format_figure(figures['samples_per_second'])} samples/s"
            + runs * self._timing.reloads,
            self._utilization_line(figures),
            f"Modelled bottleneck:  {limit['kind']}, {limit['name']}: "
            f"{format_seconds(limit['seconds'])} a sample",
        ]

    def _utilization_line(self, figures: Mapping[str, Any]) -> str:
        return (
            f"Modelled utilization: {format_figure(100 * figures['utilization'])}% of "
            f"{figures['peak_multiply_adds_per_second']:.3g} multiply-adds/s, which is one every "
            f"{self._arrangement.machine.multiply_add_cycles:g} cycles on every core"
        )

    def _figures(self) -> dict[str, Any]:
        timing, profile, epochs = self._timing, self._profile, self._arrangement.epochs
        machine, limit = self._arrangement.machine, timing.bottleneck
        blocks = [[epoch.sites[block[0]] for block in epoch.blocks] for epoch in epochs]
        areas = ([site.rectangle.width * site.rectangle.height for site in e] for e in blocks)
        used = max(map(sum, areas), default=0)
        weights = sum(site.resident_cells for site in self._arrangement.sites)
        return {
            "modelled": True,
            "device": profile.name,
            "dtype": machine.dtype.name,
            "width": profile.width,
            "height": profile.height,
            "samples": timing.samples,
            "epochs": len(epochs),
            "kernels": sum(map(len, blocks)),
            "cores": profile.cores,
            "cores_used": used,
            "occupancy": used / profile.cores,
            "fewest_cores": sum(site.fewest_cores for epoch in blocks for site in epoch),
            "weight_bytes": weights * machine.dtype.itemsize,
            "memory_bytes": profile.cores * profile.memory_bytes,
            "utilization": timing.utilization,
            "peak_multiply_adds_per_second": machine.multiply_adds_per_second,
            "latency_seconds": timing.latency,
            "seconds": timing.seconds,
            "samples_per_second": 1 / timing.seconds_per_sample if epochs else 0.0,
            "reload_seconds": timing.reload_seconds,
            "bottleneck": self._limit(limit),
            "bottleneck_nodes": self._nodes(limit.stages),
            "remedy": self._remedy(limit),
        }

    def _nodes(self, stages: Iterable[int]) -> list[str]:
        every = self._arrangement.pipeline.stages
        return [self._name(node) for index in stages for node in every[index].nodes]

    def _limit(self, limit: Bottleneck) -> dict[str, Any]:
        name = self._nodes(limit.stages)[0] if limit.kind == "kernel" else limit.name
        return {"kind": limit.kind, "name": name, "seconds": limit.seconds}

    def _remedy(self, limit: Bottleneck) -> str:
        if limit.kind != "host I/O":
            return self._narrower_format()
        if limit.name == RELOADS:
            return "Run larger batches, since a run pays for its reloads once."
        return f"Use options.placement to cut the model where its {limit.name} are smaller."

    def _narrower_format(self) -> str:
        narrow = self._arrangement.machine.narrow
        return "" if narrow else 'Try options.wafer_dtype = "float16", which halves the bytes.'

    def _block(self, epoch: int, turns: Sequence[Site]) -> dict[str, Any]:
        site, nodes = turns[0], [self._name(node) for turn in turns for node in turn.stage.nodes]
        return {
            "name": nodes[0],
            "kind": site.stage.workload.kernel.kind,
            "nodes": nodes,
            "epoch": epoch,
            **site.rectangle._asdict(),
            "cycles": site.cycles,
            "turns": len(turns),
            "bytes_per_core": site.core_bytes,
            "layout": str(site.grid),
        }

    def _stream(self, number: int, epoch: Epoch, stream: Stream) -> dict[str, Any]:
        def end(index: int | None) -> str | None:
            return None if index is None else self._name(epoch.sites[index].stage.nodes[0])

        flow, route = stream.flow, stream.route
        return {
            "value": flow.value,
            "epoch": number,
            "source": end(flow.source),
            "target": end(flow.target),
            "color": route.color,
            "lanes": len(route.paths),
            "wavelets_per_lane": route.path_wavelets,
            "relayout": stream.relayout,
            "paths": route.paths[[0, len(route.paths) // 2, -1]].tolist(),
        }
