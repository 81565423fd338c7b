"""How near each step comes to the limit that its arithmetic or its bytes set on this machine."""

from __future__ import annotations

import ipaddress
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from flowrt.device.backend import device_kind
from flowrt.observe.plan import Plan
from flowrt.observe.traces.machine import Machine, measure_machine
from flowrt.observe.traces.timings import NodeTime, StepKey, Timings
from flowrt.schedule.timeline import StepEvent, TaskEvent

# A step that moves its bytes this much faster than memory can has found them in a cache.
_FASTER_THAN_MEMORY = 1.1


@dataclass(frozen=True)
class Bound:
    limit: Literal["arithmetic", "memory", "cache"]
    dtype: str
    """The number type whose peak its arithmetic is held to."""
    seconds: float
    """The least time that the limit allows."""
    share: float
    """That time over the step's own."""
    flops: int
    """The arithmetic that the step really does. With Winograd's method, less than is counted."""


@dataclass(frozen=True)
class Roofline:
    machine: Machine
    """With as many threads as the steps had for most of their time."""
    bounds: Mapping[StepKey, Bound]
    """By partition and name, for the steps that compute or copy on this machine's CPU."""

    def bound(self, row: NodeTime) -> Bound | None:
        return self.bounds.get((row.partition, row.name))


def find_roofline(timings: Timings, plan: Plan) -> Roofline | None:
    """None if no step ran on this machine's CPU, or if its limits cannot be measured."""
    seconds_by_threads: Counter[int] = Counter()
    bounds = {}
    for key, row in timings.nodes.items():
        task, step = timings.events[key]
        if _has_a_bound(row, task, step) and (machine := measure_machine(task.threads)):
            seconds_by_threads[task.threads] += round(row.seconds * 1e9)
            flops = round(row.flops * plan._kernels.arithmetic(step.node))
            bounds[key] = _bound(row, flops, _number_type(step, plan, machine), machine)
    for threads, _ in seconds_by_threads.most_common(1):
        if machine := measure_machine(threads):
            return Roofline(machine, bounds)
    return None


def weight_shapes(step: StepEvent, plan: Plan) -> list[tuple[int, ...]]:
    """The shapes of the float32 matrices and filters that a product reads as constants."""
    if step.node.operator.kind != "product":
        return []
    named = zip(step.node.inputs, step.inputs, strict=False)
    held = [s for name, s in named if s.dtype == "float32" and name not in plan._activations]
    return [spec.static_shape for spec in held if spec.static_shape and len(spec.static_shape) > 1]


def _has_a_bound(row: NodeTime, task: TaskEvent, step: StepEvent) -> bool:
    is_free = step.node.operator.kind in ("view", "shape") or not (row.bytes and row.seconds)
    on_cpu = device_kind(task.device) == "cpu" and row.op != "Transfer"
    return on_cpu and not is_free and _is_this_machine(task.worker)


def _is_this_machine(worker: str) -> bool:
    address = urlsplit(worker)
    try:
        return not worker or ipaddress.ip_address(address.hostname or "").is_loopback
    except ValueError:
        return address.hostname == "localhost"


def _number_type(step: StepEvent, plan: Plan, machine: Machine) -> str:
    """A product is held to the peak of its narrowest operand, or of `options.precision`."""
    if step.node.operator.kind == "product":
        if any(spec.dtype in ("int8", "uint8") for spec in step.inputs):
            return "int8"
        precision, ranks = plan._settings.precision, {*map(len, weight_shapes(step, plan))}
        applies = 2 in ranks if precision == "int8" else bool(ranks)
        if applies and precision in machine.flops_per_second:
            return precision
    return "float32"


def _bound(row: NodeTime, flops: int, dtype: str, machine: Machine) -> Bound:
    limit: Literal["arithmetic", "memory", "cache"] = "memory"
    least = row.bytes / machine.memory_bytes_per_second
    if least > _FASTER_THAN_MEMORY * row.seconds:
        limit, least = "cache", row.bytes / machine.cache_bytes_per_second
    if (computing := flops / machine.flops_per_second[dtype]) > least:
        limit, least = "arithmetic", computing
    return Bound(limit, dtype, least, least / row.seconds, flops)
