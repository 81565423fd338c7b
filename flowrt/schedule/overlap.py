"""Keep several jobs under way, and give their results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from flowrt.schedule.local.pool import Pool
from flowrt.schedule.tasks import Run

Result = TypeVar("Result")

MAX_WIDTH = 512
"""The most jobs under way at once. Each has a thread, which mostly waits."""


def overlapped(
    jobs: Iterable[Callable[[Run], Result]], run: Run, width: Callable[[], int]
) -> Iterator[Result]:
    """At most `width()` jobs have been started whose results are not yet yielded.

    An error comes in its turn, after all earlier results, even if `jobs` itself raises it. When
    the iterator ends, for any reason, the jobs still under way see their run as stopped.
    """
    ended = False
    run = run.until(lambda: ended)
    pool = Pool("flowrt-batch", MAX_WIDTH)
    pending: deque[Future[Result]] = deque()
    try:
        for job in _errors_as_jobs(jobs):
            pending.append(Future())
            pool.submit(partial(_fulfil, pending[-1], job, run))
            while pending and (pending[0].done() or len(pending) >= min(width(), MAX_WIDTH)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        ended = True
        pool.close()


def _fulfil(future: Future[Result], job: Callable[[Run], Result], run: Run) -> None:
    try:
        future.set_result(job(run))
    except BaseException as error:
        future.set_exception(error)


def _errors_as_jobs(jobs: Iterable[Callable[[Run], Result]]) -> Iterator[Callable[[Run], Result]]:
    try:
        yield from jobs
    except Exception as error:
        failure = error

        def fail(run: Run) -> Result:
            raise failure

        yield fail
