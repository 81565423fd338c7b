"""A Dask client whose every wait can be broken off."""

from __future__ import annotations

import asyncio
import concurrent.futures
import operator
import pickle
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, Security, Worker, WorkerPlugin

from flowrt.errors import Fail, InvalidArgument
from flowrt.schedule.cluster.message_logs import shorten_logs
from flowrt.schedule.serialization import Releasable

POLL_SECONDS = 0.1
PART_BYTES = 8_000_000
"""The most that one task carries. Dask warns of graphs over 10 MB."""

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
_FAREWELL_SECONDS = 5

Check = Callable[[], None]
"""Called now and then during a wait. It ends the wait by raising."""


class WorkerLost(Exception):
    """The batch must be sent again."""


class Kept(WorkerPlugin):
    """A value on every worker, those that join later too."""

    def __init__(self, value: Releasable) -> None:
        self.value = value

    def teardown(self, worker: Worker) -> None:
        self.value.release()


class Connection:
    def __init__(self, scheduler: Client | str) -> None:
        self._owned = isinstance(scheduler, str)
        self.client = _connect(scheduler) if isinstance(scheduler, str) else scheduler
        if self.client.asynchronous:
            raise InvalidArgument("scheduler must be a blocking Client, not an asynchronous one")
        self.address = address_of(scheduler)
        self._kept: set[str] = set()
        self._keeping = threading.Lock()
        self.check()

    def check(self) -> None:
        if self.client.status != "running":
            raise Fail(f"the connection to the Dask scheduler at {self.address} is closed or lost")

    def workers(self, check: Check) -> dict[str, dict[str, Any]]:
        """What the scheduler knows of each worker, by address."""
        scheduler: Any = self.client.scheduler
        return dict(self._ask(lambda: scheduler.identity(n_workers=-1), check)["workers"])

    def ask_workers(
        self, function: Callable[..., Any], workers: list[str], check: Check
    ) -> dict[str, Any]:
        """Call it on these workers at once, ahead of their tasks. An error is a result too."""
        return dict(self._ask(self._on_workers(function, workers), check))

    def start_on_workers(
        self, function: Callable[..., Any], workers: list[str]
    ) -> concurrent.futures.Future[Any]:
        """As `ask_workers`, without waiting."""
        return self._start(self._on_workers(function, workers))

    def admit(self, workers: Sequence[str]) -> None:
        """Get ready to send batches to these."""
        if workers:
            self._start(partial(shorten_logs, self.client, workers))

    def _on_workers(self, function: Callable[..., Any], workers: list[str]) -> Callable[[], Any]:
        return partial(self.client.run, function, workers=workers, on_error="return")

    def submit(
        self, name: str, worker: str, function: Callable[..., Any], *given: Any, **options: Any
    ) -> Future[Any]:
        """`given` are bytes or futures. The dashboard shows `name`."""
        self.check()
        # A reused key would give a stale result.
        key = f"{name}-{uuid.uuid4().hex}"
        # The scheduler unpickles every task. Sealed, this one does not make it import flowrt.
        sealed = Task(None, pickle.loads, pickle.dumps(function))
        call: Any = operator.call
        return self.client.submit(call, sealed, *given, key=key, workers=[worker], **options)

    def send(self, payload: bytes, worker: str, made: list[Future[Any]]) -> list[Any]:
        """Arguments for a task on `worker`, which joins them. Their futures are added to `made`."""
        if len(payload) <= PART_BYTES:
            return [payload]
        starts = range(0, len(payload), PART_BYTES)
        parts = [self.submit("send", worker, bytes, payload[i : i + PART_BYTES]) for i in starts]
        made += parts
        return list(parts)

    def results(self, futures: Sequence[Future[Any]], check: Check) -> list[Any]:
        try:
            return list(self._wait(lambda: self.client.gather(futures, asynchronous=True), check))
        except (KilledWorker, concurrent.futures.CancelledError) as error:
            self.check()
            raise WorkerLost(str(error)) from error
        except OSError as error:
            raise Fail(f"the cluster at {self.address} failed: {error}") from error

    def finish(self, future: Future[Any], check: Check) -> None:
        """Wait for a task, and leave its result where it is."""
        self._wait(future.exception, check)
        if future.status != "finished":
            self.results([future], check)

    def cancel(self, futures: Sequence[Future[Any]]) -> None:
        if futures and self.client.status == "running":
            self._start(lambda: self.client.cancel(futures, asynchronous=True))

    def keep(self, name: str, value: Releasable) -> None:
        """Put the value on all workers until `close`, as the plugin of this name."""
        with self._keeping:
            if name in self._kept:
                return
            # The caller may be pickling a graph, and so hold a lock that its client's loop needs.
            courier = _connect(self.address, self.client.security)
            try:
                courier.register_plugin(Kept(value), name)
            except Exception as error:
                with suppress(Exception):
                    courier.unregister_worker_plugin(name)
                raise Fail(f"a worker of {self.address} cannot take the model: {error}") from error
            finally:
                courier.close()
            self._kept.add(name)

    def farewell(self, function: Callable[..., None], workers: list[str]) -> None:
        """Remove what was kept, and call the function on those of the workers that answer soon."""
        deadline = time.monotonic() + _FAREWELL_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with suppress(Fail, OSError):
            while self._kept:
                self._ask(lambda: self.client.unregister_worker_plugin(self._kept.pop()), check)
            if present := [address for address in self.workers(check) if address in workers]:
                self.ask_workers(function, present, check)

    def close(self) -> None:
        if self._owned:
            self.client.close()

    def _ask(self, call: Callable[[], Any], check: Check) -> Any:
        deadline = time.monotonic() + _ANSWER_SECONDS

        def check_in_time() -> None:
            check()
            if time.monotonic() > deadline:
                raise Fail(f"the cluster at {self.address} gave no answer in {_ANSWER_SECONDS} s")

        try:
            return self._wait(call, check_in_time)
        except TimeoutError:
            raise
        except OSError as error:
            raise Fail(f"lost the Dask scheduler at {self.address}: {error}") from error

    def _wait(self, call: Callable[[], Any], check: Check) -> Any:
        self.check()
        # Never cancelled: the client merges gathers, so that would cancel other threads' too.
        answer = self._start(call)
        while not concurrent.futures.wait([answer], POLL_SECONDS).done:
            self.check()
            check()
        return answer.result()

    def _start(self, call: Callable[[], Awaitable[Any]]) -> concurrent.futures.Future[Any]:
        async def on_the_loop() -> Any:
            return await call()

        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(on_the_loop(), loop.asyncio_loop)


def address_of(scheduler: Client | str) -> str:
    if isinstance(scheduler, str):
        return scheduler
    return str(getattr(scheduler.scheduler, "address", "an unknown address"))


def _connect(address: str, security: Security | None = None) -> Client:
    try:
        return Client(
            address,
            timeout=_CONNECT_SECONDS,
            set_as_default=False,
            security=security,
            name="flowrt",
        )
    except OSError as error:
        raise Fail(
            f"cannot reach a Dask scheduler at {address} in {_CONNECT_SECONDS} s; "
            "start one with `dask scheduler`"
        ) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"cannot use {address!r} as a Dask scheduler: {error}") from error
