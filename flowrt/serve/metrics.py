"""Prometheus's view of the statistics."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from flowrt.serve.catalog import Catalog
from flowrt.serve.statistics import LATENCY_BOUNDS, Statistics

_LABELS = ["model", "version"]
# Dashboards and autoscalers made for Triton read these. As counters, they would gain "_total".
_TRITON: dict[str, tuple[str, Callable[[Statistics], int]]] = {
    "request_success": ("Requests answered.", lambda s: s.success.count),
    "request_failure": ("Requests refused, failed or abandoned.", lambda s: s.fail.count),
    "count": ("Rows computed.", lambda s: s.rows),
    "exec_count": ("Batches run.", lambda s: s.batches),
    "request_duration_us": ("Time of answered requests.", lambda s: s.success.ns // 1000),
    "queue_duration_us": ("Time that requests waited.", lambda s: s.queue.ns // 1000),
    "compute_infer_duration_us": ("Time that requests ran.", lambda s: s.compute.ns // 1000),
}


def make_registry(catalog: Catalog) -> CollectorRegistry:
    """Not the global one, so that several apps, and the user's own metrics, can share a process."""
    registry = CollectorRegistry()
    registry.register(_ModelCollector(catalog))
    ProcessCollector(registry=registry)
    return registry


class _ModelCollector(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "flowrt_requests", "Requests, by HTTP status.", labels=[*_LABELS, "status"]
        )
        tokens = CounterMetricFamily(
            "flowrt_tokens", "Tokens read and generated.", labels=[*_LABELS, "kind"]
        )
        seconds = HistogramMetricFamily(
            "flowrt_request_seconds", "Time of answered requests.", labels=_LABELS
        )
        ready = GaugeMetricFamily("flowrt_ready", "1 once a run has passed.", labels=_LABELS)
        pending = GaugeMetricFamily(
            "nv_inference_pending_request_count", "Requests that wait.", labels=_LABELS
        )
        triton = {
            name: UnknownMetricFamily(f"nv_inference_{name}", text, labels=_LABELS)
            for name, (text, _) in _TRITON.items()
        }
        for model in self._catalog:
            labels, statistics = [model.name, model.version], model.statistics
            for status, count in statistics.statuses.items():
                requests.add_metric([*labels, str(status)], count)
            for kind, count in statistics.tokens.items():
                tokens.add_metric([*labels, kind], count)
            bounds = [*map(str, map(float, LATENCY_BOUNDS)), "+Inf"]
            buckets = [*zip(bounds, accumulate(statistics.latencies), strict=True)]
            seconds.add_metric(labels, buckets, statistics.success.ns / 1e9)
            ready.add_metric(labels, model.ready)
            pending.add_metric(labels, model.waiting)
            for name, (_, read) in _TRITON.items():
                triton[name].add_metric(labels, read(statistics))
        yield from (requests, tokens, seconds, ready, pending, *triton.values())
