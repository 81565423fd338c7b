"""Times several calls in alternating rounds, so that a drift in the machine's speed hits all."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

# Long enough for the last runtime's idle threads to stop spinning.
_PAUSE_SECONDS = 0.15


@dataclass
class Timing:
    rounds: list[float] = field(default_factory=list)
    """The median time of a call in each round."""

    @property
    def seconds(self) -> float:
        """The lower quartile. Noise only ever adds time, so this repeats better than the median."""
        return float(np.quantile(self.rounds, 0.25))

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def ratio_quartiles(self, other: "Timing") -> tuple[float, float]:
        low, high = np.quantile(np.divide(self.rounds, other.rounds), [0.25, 0.75])
        return float(low), float(high)


def time_calls(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds_each: float
) -> dict[str, Timing]:
    """Each round gives every call a turn, in rotating order."""
    names = list(calls)
    timings = {name: Timing() for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE_SECONDS)
            timings[name].rounds.append(_turn(calls[name], seconds_each))
    return timings


def _turn(call: Callable[[], object], seconds: float) -> float:
    call()  # wakes its threads and refills the caches
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
