"""Move times from workers' clocks to the caller's."""

import time
from dataclasses import replace

from flowrt.schedule.cluster.workers import Workers
from flowrt.schedule.timeline import TaskEvent

_READINGS = 3
# Two machines' clocks drift apart by up to a millisecond in this time.
_VALID_SECONDS = 20


class Clocks:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._offsets: dict[str, tuple[int | None, float]] = {}

    async def shifted(self, event: TaskEvent) -> TaskEvent | None:
        """The event on the caller's clock, or None if its worker left before it could be asked."""
        offset, expiry = self._offsets.get(event.worker, (None, 0.0))
        if time.monotonic() > expiry:
            measured = await self._measure(event.worker)
            offset = offset if measured is None else measured
            self._offsets[event.worker] = offset, time.monotonic() + _VALID_SECONDS
        if offset is None:
            return None
        steps = [
            step._replace(start_ns=step.start_ns + offset, end_ns=step.end_ns + offset)
            for step in event.steps
        ]
        start, end = event.start_ns + offset, event.end_ns + offset
        return replace(event, start_ns=start, end_ns=end, steps=steps)

    async def _measure(self, worker: str) -> int | None:
        """The worker reads its clock between two readings of ours, which bounds the difference."""
        lows, highs = [], []
        for _ in range(_READINGS):
            before = time.perf_counter_ns()
            reading = await self._workers.ask(worker, time.perf_counter_ns)
            if not isinstance(reading, int):
                return None
            lows.append(before - reading)
            highs.append(time.perf_counter_ns() - reading)
        low, high = max(lows), min(highs)
        # Processes of one machine share this clock, and then 0 is exact.
        return 0 if low <= 0 <= high else (low + high) // 2
