"""Spread a call's images and batches over the session's threads.

A batch of texts takes milliseconds, so threads that share one often wait: for each other between
kernels, and for the Python around the run. With a batch each, they hardly wait at all.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from flowrt.api.options import RunOptions
from flowrt.api.session import InferenceSession
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.overlap import overlapped
from flowrt.schedule.tasks import Run
from flowrt.schedule.threads import borrow_threads, return_threads
from flowrt_kernels.specs import Value

RunModel = Callable[[Sequence[str], Mapping[str, Any]], list[Value]]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# With fewer, batches of unequal size would leave some threads idle for too much of the time.
_LEAST_BATCHES_EACH = 3


def free_threads(session: InferenceSession) -> int:
    """How many threads a run would get now."""
    try:
        return borrow_threads(session._plain_run.context.threads)
    finally:
        return_threads()


def map_on_threads(
    function: Callable[[_Item, Run], _Result], items: Sequence[_Item], run: Run, threads: int
) -> list[_Result]:
    """Each thread takes the next item. The error that is raised is that of the earliest item."""
    if min(threads, len(items)) <= 1:
        return [function(item, run) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: dict[int, Exception] = {}

    def work(run: Run) -> None:
        while not errors:
            run.context.check_stopped()
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item, run)
            except Exception as error:
                errors[index] = error

    list(overlapped([work] * min(threads, len(items)), run, lambda: threads))
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def share_threads(
    session: InferenceSession,
    process: Callable[[_Item, RunModel], _Result],
    batches: Sequence[_Item],
    options: RunOptions | None,
) -> list[_Result]:
    """Process batches a thread each if there are many, and the last few on all threads."""
    threads, results = free_threads(session), []
    if threads > 1 and len(batches) >= _LEAST_BATCHES_EACH * threads and _is_plain(session):
        runner = LocalRunner("threads", 1, 1)
        run = session._plain_run.until(lambda: bool(options and options.terminate))

        def alone(batch: _Item, run: Run) -> _Result:
            return process(batch, partial(session._engine.run, run=run, runner=runner))

        results = map_on_threads(alone, batches[: len(batches) // threads * threads], run, threads)

    def together(names: Sequence[str], feeds: Mapping[str, Any]) -> list[Value]:
        return session.run(names, feeds, options)

    return results + [process(batch, together) for batch in batches[len(results) :]]


def _is_plain(session: InferenceSession) -> bool:
    """Whether it runs in this process, untraced, on devices that take several runs at once."""
    is_traced = session._profiler is not None or bool(session._watchers)
    is_threaded = isinstance(session._runner, LocalRunner) and session._runner.address == "threads"
    return is_threaded and not is_traced and not session._engine.usual.obstacle
