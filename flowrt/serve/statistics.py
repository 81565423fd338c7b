"""What each model has done since the server started, for Triton's statistics and for Prometheus."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flowrt.serve.failures import status_of

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
"""In seconds."""
_MOST_BATCH_SIZES = 512


@dataclass
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        self.count += count
        self.ns += ns


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.success, self.fail = Duration(), Duration()
        """Whole requests."""
        self.queue, self.compute = Duration(), Duration()
        """As in Triton, each request of a batch counts all of the batch's time."""
        self.rows = self.batches = 0
        self.batch_sizes: dict[int, Duration] = {}
        """The batches of each number of rows, for the first few hundred such numbers."""
        self.statuses: Counter[int] = Counter()
        self.tokens: Counter[str] = Counter()
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        """How many successful requests took up to each bound, and longer than the one before."""
        self.last_request_ms = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Count one request. Only the event loop calls this."""
        started, status = time.perf_counter_ns(), 200
        try:
            yield
        except BaseException as error:
            status = status_of(error)
            raise
        finally:
            ns = time.perf_counter_ns() - started
            self.statuses[status] += 1
            self.last_request_ms = time.time_ns() // 10**6
            (self.success if status == 200 else self.fail).add(ns)
            if status == 200:
                self.latencies[bisect_left(LATENCY_BOUNDS, ns / 1e9)] += 1

    def add_batch(self, rows: int, waits_ns: Sequence[int], run_ns: int) -> None:
        with self._lock:
            self.rows += rows
            self.batches += 1
            if rows in self.batch_sizes or len(self.batch_sizes) < _MOST_BATCH_SIZES:
                self.batch_sizes.setdefault(rows, Duration()).add(run_ns)
            self.queue.add(sum(waits_ns), len(waits_ns))
            self.compute.add(run_ns * len(waits_ns), len(waits_ns))
