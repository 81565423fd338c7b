"""A wafer partition as users see it: where each kernel lies, and how fast it is modelled to be."""

import os
from collections.abc import Mapping
from typing import Any

from flowrt.backends.wse import floorplan_picture
from flowrt.backends.wse.arrangement import Epoch, Site, Stream
from flowrt.backends.wse.timing import Timing
from flowrt.device.simulated import Span
from flowrt.display import drawing
from flowrt.display.names import counted
from flowrt.display.units import format_seconds
from flowrt.graph import Node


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
        return self._figures() | {
            "placements": [self._site(n, site) for n, e in epochs for site in e.sites.values()],
            "routes": [self._stream(n, e, stream) for n, e in epochs for stream in e.streams],
            "busiest_links": [epoch.busiest_link._asdict() for _, epoch in epochs],
            "constants": {
                name: {"value": getattr(self._profile, name), **evidence._asdict()}
                for name, evidence in self._profile.evidence.items()
            },
        }

    def lines(self) -> list[str]:
        """The main figures, as text."""
        figures = self._figures()
        limit, epochs = self._timing.bottleneck, figures["epochs"]
        fabric = f"{figures['device']}, {figures['width']} x {figures['height']} cores"
        reloads = f", of which {format_seconds(figures['reload_seconds'])} reloading"
        runs = f", in runs of {figures['samples']}"
        return [
            f"{fabric}, {figures['dtype']}: {counted(figures['kernels'], 'kernel')} in "
            f"{counted(epochs, 'epoch')}, on {'up to ' * (epochs > 1)}"
            f"{counted(figures['cores_used'], 'core')} ({figures['occupancy']:.1%})",
            f"Modelled latency:     {format_seconds(figures['latency_seconds'])}"
            + reloads * self._timing.reloads,
            f"Modelled throughput:  {figures['samples_per_second']:,.0f} samples/s"
            + runs * self._timing.reloads,
            f"Modelled utilization: {figures['utilization']:.1%} of the wafer's multiply-add rate",
            f"Modelled bottleneck:  {limit.kind}, {limit.name}: "
            f"{format_seconds(limit.seconds)} a sample",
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
        from flowrt.backends.wse.checker import check_floorplan
        from flowrt.backends.wse.checker_input import checker_input

        for epoch in checker_input(self._arrangement):
            check_floorplan(epoch)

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

    def _figures(self) -> dict[str, Any]:
        timing, profile, epochs = self._timing, self._profile, self._arrangement.epochs
        areas = ([s.rectangle.width * s.rectangle.height for s in e.sites.values()] for e in epochs)
        used = max(map(sum, areas), default=0)
        return {
            "modelled": True,
            "device": profile.name,
            "dtype": self._arrangement.machine.dtype.name,
            "width": profile.width,
            "height": profile.height,
            "samples": timing.samples,
            "epochs": len(epochs),
            "kernels": len(self._arrangement.sites),
            "cores": profile.cores,
            "cores_used": used,
            "occupancy": used / profile.cores,
            "utilization": timing.utilization,
            "latency_seconds": timing.latency,
            "seconds": timing.seconds,
            "samples_per_second": 1 / timing.seconds_per_sample if epochs else 0.0,
            "reload_seconds": timing.reload_seconds,
            "bottleneck": timing.bottleneck._asdict(),
        }

    def _site(self, epoch: int, site: Site) -> dict[str, Any]:
        nodes = [self._name(node) for node in site.stage.nodes]
        return {
            "name": nodes[0],
            "kind": site.stage.workload.kernel.kind,
            "nodes": nodes,
            "epoch": epoch,
            **site.rectangle._asdict(),
            "cycles": site.cycles,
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
