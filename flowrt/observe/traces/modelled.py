"""A simulated device's modelled figures, and its time for one sample apart from wall time."""

from dataclasses import dataclass

from flowrt.observe.plan import Plan
from flowrt.partition.totals import ModelledTotal, modelled_total


@dataclass(frozen=True)
class Forecast:
    """What the device itself would do, over all the simulated partitions."""

    device: str
    latency_seconds: float
    limit_kind: str
    limit_name: str
    limit_seconds: float
    limit_nodes: tuple[str, ...]
    samples_per_second: float = 0.0
    remedy: str = ""


@dataclass(frozen=True)
class ModelledStep:
    node: str
    kernel: str
    partition: str
    epoch: int
    start: float
    end: float
    lane: int
    """Steps that overlap are in different lanes."""


def total_of(plan: Plan) -> ModelledTotal | None:
    floorplans = plan.floorplans.items()
    return modelled_total({name: f.summary() for name, f in floorplans if hasattr(f, "summary")})


def forecast(plan: Plan) -> Forecast | None:
    """A back end that gives no totals is judged by its spans."""
    device = plan._simulated_name
    if total := total_of(plan):
        limit = [total.bottleneck[key] for key in ("kind", "name", "seconds")]
        rest = tuple(total.bottleneck_nodes), total.samples_per_second, total.remedy
        return Forecast(device, total.latency_seconds, limit[0], limit[1], limit[2], *rest)
    if not (steps := modelled_steps(plan)):
        return None
    slowest = max(steps, key=lambda step: step.end - step.start)
    latency, seconds = max(step.end for step in steps), slowest.end - slowest.start
    return Forecast(device, latency, "kernel", slowest.node, seconds, (slowest.node,))


def modelled_steps(plan: Plan) -> list[ModelledStep]:
    """Partitions follow one another with no gap: the CPU's time between them is not modelled."""
    steps: list[ModelledStep] = []
    free_at: list[float] = []
    for partition, floorplan in plan.floorplans.items():
        offset = max(free_at, default=0.0)
        for span in sorted(floorplan.spans(), key=lambda span: span.start):
            start, end = offset + span.start, offset + (span.start + span.duration)
            lane = next((i for i, free in enumerate(free_at) if free <= start), len(free_at))
            free_at[lane : lane + 1] = [end]
            where = (span.node, span.kernel, partition, span.epoch)
            steps.append(ModelledStep(*where, start, end, lane))
    return steps
