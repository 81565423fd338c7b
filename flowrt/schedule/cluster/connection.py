"""A session's own Dask client, whose every wait can be interrupted."""

from __future__ import annotations

import asyncio
import concurrent.futures
import operator
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import dask
from dask.task_spec import Task
from distributed import Client, Future, Security

from flowrt.errors import Fail, InvalidArgument
from flowrt.version import __version__

POLL_SECONDS = 0.1
PART_BYTES = 8_000_000
"""The most that one message carries. Dask warns of graphs over 10 MB."""

_CONNECT_SECONDS = 5
# Dask keeps a connection's last 1,000 messages for debugging, and batches travel in those.
_MESSAGES_KEPT = 8

Check = Callable[[], None]
"""Called now and then during a wait. It ends the wait by raising."""


class Address(str):
    """A scheduler's address, with the settings that are needed to connect to it again."""

    security: Security | None = None
    direct_to_workers: bool | None = None

    @staticmethod
    def of(scheduler: Any) -> Address:
        """From text, a `Client`, or a cluster object such as a `LocalCluster`."""
        if isinstance(scheduler, Client):
            if scheduler.asynchronous:
                raise InvalidArgument("scheduler must be a blocking Client, not asynchronous")
            if scheduler.scheduler is None:
                raise Fail("the Client's connection to its Dask scheduler is closed or lost")
            address = Address(scheduler.scheduler.address)
        else:
            address = Address(getattr(scheduler, "scheduler_address", scheduler))
        address.security = getattr(scheduler, "security", None)
        address.direct_to_workers = getattr(scheduler, "direct_to_workers", None)
        return address


class Connection:
    """It is never the user's client. So its end, by any cause, tells the workers to clean up."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.client = _connect(address)
        self._stream = self.client.scheduler_comm

    @property
    def lost(self) -> bool:
        # A client that has reconnected by itself has a new stream, and has lost its tasks.
        return self.client.status != "running" or self.client.scheduler_comm is not self._stream

    def check(self) -> None:
        if self.lost:
            raise Fail(f"the connection to the Dask scheduler at {self.address} is closed or lost")

    def deadline(self, seconds: float, check: Check = lambda: None) -> Check:
        """The same check, which also fails once this time has passed."""
        end = time.monotonic() + seconds

        def check_in_time() -> None:
            check()
            if time.monotonic() > end:
                raise Fail(f"the cluster at {self.address} gave no answer in {seconds} s")

        return check_in_time

    def submit(
        self, name: str, call: bytes, needs: Sequence[Any] = (), workers: Any = None, **options: Any
    ) -> list[Future[Any]]:
        """Run the pickled function on the results of `needs`. The dashboard shows `name`.

        The last future is the task's. Any others carry the parts of a large `call`.
        """
        self.check()
        options |= {"workers": workers, "allow_other_workers": bool(workers)}

        def submit(name: str, function: Any, *arguments: Any) -> Future[Any]:
            key = f"{name}-{uuid.uuid4().hex}"  # A reused key would give a stale result.
            return self.client.submit(function, *arguments, key=key, **options)

        starts = range(0, len(call), PART_BYTES) if len(call) > PART_BYTES else ()
        parts: list[Any] = [
            submit("send", bytes, call[start : start + PART_BYTES]) for start in starts
        ]
        # The scheduler unpickles every task. Left as bytes, this one does not need flowrt there.
        checked = Task(None, pickle.loads, _CHECKED_CALL)
        return [*parts, submit(name, operator.call, checked, parts or [call], *needs)]

    def start(self, call: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        """Await `call()` on the client's event loop."""

        async def on_the_loop() -> Any:
            return await call()

        self.check()
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(on_the_loop(), loop.asyncio_loop)

    def start_on(self, worker: str, call: bytes) -> concurrent.futures.Future[Any]:
        """Call the pickled function in a thread of the worker, ahead of its tasks."""

        async def in_thread() -> Any:
            return await asyncio.to_thread(pickle.loads(call))

        return self.start(lambda: self.client.run(in_thread, workers=[worker], on_error="return"))

    def wait(self, answer: concurrent.futures.Future[Any], check: Check) -> Any:
        # Never cancelled: the client merges requests, so that would cancel other threads' too.
        while not concurrent.futures.wait([answer], POLL_SECONDS).done:
            self.check()
            check()
        try:
            return answer.result()
        except OSError as error:
            raise Fail(f"lost the Dask scheduler at {self.address}: {error}") from error


def _connect(address: Address) -> Client:
    try:
        with dask.config.set({"distributed.admin.low-level-log-length": _MESSAGES_KEPT}):
            return Client(
                str(address),
                timeout=_CONNECT_SECONDS,
                set_as_default=False,
                security=address.security,
                direct_to_workers=address.direct_to_workers,
                name="flowrt",
            )
    except OSError as error:
        raise Fail(
            f"cannot reach a Dask scheduler at {address} in {_CONNECT_SECONDS} s; "
            "start one with `dask scheduler`"
        ) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"cannot use {address!r} as a Dask scheduler: {error}") from error


def _checked_call(version: str) -> Callable[..., Any]:
    # A nested function is pickled by value, so a worker without flowrt can run it.
    def call(parts: list[bytes], *arguments: Any) -> Any:
        try:
            found = f"has flowrt {__import__('flowrt').__version__}"
        except Exception as error:
            found = f"cannot import flowrt ({error!r})"
        if found != f"has flowrt {version}":
            raise ImportError(
                f"the worker at {__import__('distributed').get_worker().address} {found}, and "
                f"this client has flowrt {version}; install the same version on every worker",
                name="flowrt",
            )
        return pickle.loads(b"".join(parts))(*arguments)

    return call


_CHECKED_CALL = cloudpickle.dumps(_checked_call(__version__))
