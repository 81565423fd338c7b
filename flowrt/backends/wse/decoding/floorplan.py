"""A placed decoding step's figures: tokens a second, and where a token's time goes."""

from collections.abc import Mapping
from typing import Any

from flowrt.backends.wse.arrangement import Arrangement
from flowrt.backends.wse.floorplan import WaferFloorplan
from flowrt.backends.wse.timing import Bottleneck, EpochTiming, Timing
from flowrt.display.units import format_bytes, format_seconds
from flowrt.partition.totals import format_figure
from flowrt_kernels.locks import cached_property

_ROUND_TRIPS = "round trips"


class _TokenTiming(Timing):
    """A token needs the one before it, so nothing overlaps, not even the trips to the host."""

    @cached_property
    def epochs(self) -> list[EpochTiming]:
        epochs = []
        for epoch in Timing(self.arrangement, 1).epochs:
            trips = Bottleneck("host I/O", _ROUND_TRIPS, epoch.latency - self._on_wafer(epoch))
            limit = max(epoch.bottleneck, trips, key=lambda limit: limit.seconds)
            epochs.append(epoch._replace(bottleneck=limit))
        return epochs

    @property
    def seconds_per_sample(self) -> float:
        return self.latency

    def parts(self) -> dict[str, float]:
        """They add up to the latency."""
        on_wafer = sum(map(self._on_wafer, self.epochs))
        kernels = sum(self._seconds(stage) for e in self.epochs for stage in e.critical_path)
        return {
            "kernels": kernels,
            "routes": on_wafer - kernels,
            "host": self.latency - self.reload_seconds - on_wafer,
            "reloads": self.reload_seconds,
        }

    def _on_wafer(self, epoch: EpochTiming) -> float:
        first, last = epoch.critical_path[0], epoch.critical_path[-1]
        return epoch.starts[last] + self._seconds(last) - epoch.starts[first]

    def _seconds(self, stage: int) -> float:
        site = next(e.sites[stage] for e in self.arrangement.epochs if stage in e.sites)
        return site.cycles / self.arrangement.machine.profile.clock_hz


class DecodingFloorplan(WaferFloorplan):
    def __init__(self, arrangement: Arrangement, cache_cells: int, context: int) -> None:
        timing = _TokenTiming(arrangement, 1)
        super().__init__(timing, {})
        self.context = context
        self._parts = timing.parts()
        self._cache_bytes = cache_cells * arrangement.machine.dtype.itemsize

    def _figures(self) -> dict[str, Any]:
        figures = super()._figures()
        return figures | {
            "weight_bytes": figures["weight_bytes"] - self._cache_bytes,
            "cache_bytes": self._cache_bytes,
            "tokens_per_second": figures["samples_per_second"],
            "token_seconds": dict(self._parts),
        }

    def _remedy(self, limit: Bottleneck) -> str:
        """One request has no batch to enlarge, and no smaller cut."""
        return "" if limit.name == _ROUND_TRIPS else self._narrower_format()

    def _speed_lines(self, figures: Mapping[str, Any]) -> list[str]:
        latency, limit = figures["latency_seconds"], figures["bottleneck"]
        shares = ", ".join(f"{name} {format_seconds(s)}" for name, s in self._parts.items() if s)
        held = "reloaded for every token" if self._timing.reloads else "kept on the wafer"
        return [
            f"Cache:                {format_bytes(self._cache_bytes)} more for "
            f"{self.context:,} tokens, {held}",
            f"Modelled latency:     {format_seconds(latency)} a token: {shares}",
            f"Modelled decoding:    {format_figure(1 / latency)} tokens/s for one request, or "
            f"{format_figure(1 / (latency - self._parts['host']))} without the trips to the host",
            self._utilization_line(figures),
            f"Modelled bottleneck:  {limit['kind']}, {limit['name']}: "
            f"{format_seconds(limit['seconds'])} a token",
        ]
