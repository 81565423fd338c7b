"""A simulated device's modelled time for one sample, laid out as a track apart from wall time."""

from dataclasses import dataclass

from flowrt.observe.plan import Plan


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
