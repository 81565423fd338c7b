"""Run in this process: whole, in batch shards or as parallel branches, whichever is quickest."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any

from flowrt.partition.batching.proof import SeparateRows
from flowrt.schedule.costs import TASK_SECONDS, Estimate, side_by_side
from flowrt.schedule.executable import Executable
from flowrt.schedule.serialization import PortableModel
from flowrt.schedule.sharding import (
    Shapes,
    Sharding,
    choose_sharding,
    count_elements,
    join_results,
    milliseconds,
    shapes_of,
    split_feeds,
)
from flowrt.schedule.tasks import Run, Values
from flowrt.schedule.threads import borrow_threads, default_thread_count, return_threads
from flowrt_kernels.specs import Value

# Estimates are rough, so shards or branches must be estimated below this share of the time.
_REQUIRED_SHARE = 0.95


class LocalRunner:
    def __init__(self, scheduler: str, threads: int, shards: int) -> None:
        """0 threads is the whole budget, and 0 shards leaves their number to the cost model."""
        self.address = self._scheduler = scheduler
        self._threads = threads
        self._shards = shards

    def prepare(self, executable: Executable) -> None:
        executable.compile()

    def arrange(self, executable: Executable, shapes: Shapes) -> tuple[Executable, Sharding]:
        """What `run` executes for these shapes, when no other run holds threads."""
        branch, sharding = self._choose(executable, shapes, self._threads or default_thread_count())
        return (branch and executable.branched) or executable, sharding

    def run(self, executable: Executable, feeds: Values, run: Run) -> list[Value]:
        try:
            threads = borrow_threads(self._threads)
            run = run.on(threads)
            if threads > 1 or self._shards > 1:
                branch, count = self._choice(executable, feeds, threads)
                if count > 1 and isinstance(rows := executable.rows, SeparateRows):
                    shards = split_feeds(rows, feeds, count)
                    parts = executable.run_shards(shards, run, self._scheduler)
                    return join_results(rows.outputs, parts)
                if branch and executable.branched:
                    executable = executable.branched
            return executable.run(feeds, run, self._scheduler)
        finally:
            try:
                return_threads()
            except BaseException:  # Ctrl-C cut it short.
                return_threads()
                raise

    def run_each(
        self, executable: Executable, pieces: Sequence[Values], run: Run
    ) -> list[list[Value]]:
        return [self.run(executable, feeds, run) for feeds in pieces]

    def width(self) -> int:
        """One batch already fills the threads."""
        return 1

    def map_tasks(
        self, model: PortableModel, function: Callable[..., Any], items: Iterable[Any], run: Run
    ) -> Generator[tuple[Any, Any], None, None]:
        engine = model.open()
        for item in items:
            yield item, function(engine, self, run, item)

    def runs_tasks_remotely(self, executable: Executable) -> bool:
        return False

    def slots(self, run: Run) -> int:
        return 1

    def offer(self, model: PortableModel) -> None:
        return None

    def weight_limit(self) -> float:
        return math.inf

    def close(self) -> None:
        pass

    def _choice(self, executable: Executable, feeds: Values, threads: int) -> tuple[bool, int]:
        """`_choose`, cached by shape: whether to run branches, and the number of shards."""
        sizes = [getattr(value, "shape", None) for value in feeds.values()]
        key = self._scheduler, self._shards, threads, *feeds, *sizes
        choice = executable.choices.peek(key)
        if choice is None:
            choice, shapes = (False, 1), shapes_of(feeds)
            if self._shards > 1 or self._might_gain(executable, shapes, threads):
                branch, sharding = self._choose(executable, shapes, threads)
                choice = branch, sharding.count
            executable.choices.put(key, choice)
        return choice

    def _might_gain(self, executable: Executable, shapes: Shapes, threads: int) -> bool:
        """Whether even a perfect split would save time. If not, the batch proof is skipped."""
        if self._obstacle(executable, threads):
            return False
        load = executable.costs.whole.at(count_elements(shapes))
        return load.total / threads + TASK_SECONDS < _REQUIRED_SHARE * load.seconds(threads)

    def _choose(
        self, executable: Executable, shapes: Shapes, threads: int
    ) -> tuple[bool, Sharding]:
        elements = count_elements(shapes)
        obstacle = self._obstacle(executable, threads)
        advise = partial(_advise, executable, elements, threads, obstacle)
        sharding = choose_sharding(executable.rows, shapes, self._shards, advise)
        may_branch = sharding.count == 1 and self._might_gain(executable, shapes, threads)
        return may_branch and _branches_pay(executable, elements, threads), sharding

    def _obstacle(self, executable: Executable, threads: int) -> str | None:
        if threads == 1:
            return "there is one thread"
        if self._scheduler == "synchronous":
            return "the synchronous scheduler runs one task at a time"
        return executable.obstacle


def _advise(
    executable: Executable, elements: int, threads: int, obstacle: str | None, length: int
) -> Sharding:
    if obstacle:
        return Sharding(1, obstacle)
    costs, count = executable.costs, min(threads, length)
    whole = costs.whole.at(elements).seconds(threads)
    longest = costs.whole.at(elements * math.ceil(length / count) / length)
    overhead = TASK_SECONDS * (1 + count * len(executable.tasks)) + costs.joining_seconds(elements)
    split = side_by_side([longest] * count, threads) + overhead
    times = (
        f"an estimated {milliseconds(split)} in {count} shards, against "
        f"{milliseconds(whole)} with {threads} threads inside each operator"
    )
    if split < _REQUIRED_SHARE * whole:
        return Sharding(count, f"the rows are separate: {times}")
    return Sharding(1, f"the rows are separate, but shards would not pay: {times}")


def _branches_pay(executable: Executable, elements: int, threads: int) -> bool:
    # Threaded kernels fill the cores already. Most models thus skip the search for branches.
    if executable.costs.whole.at(elements).single < 8 * TASK_SECONDS or not executable.branched:
        return False

    def seconds(levels: Sequence[Sequence[Estimate]]) -> float:
        loads = [[estimate.at(elements) for estimate in level] for level in levels]
        return sum(side_by_side(level, threads) + TASK_SECONDS * len(level) for level in loads)

    plain, branched = map(seconds, executable.level_estimates)
    return branched < _REQUIRED_SHARE * plain
