"""A session's own Dask client. Coroutines on its event loop do the talking, and threads wait."""

from __future__ import annotations

import asyncio
import operator
import pickle
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import dask
from dask.task_spec import Task
from distributed import Client, Future, Security

from flowrt.errors import ClusterUnavailable, InvalidArgument
from flowrt.version import __version__

POLL_SECONDS = 0.1
PART_BYTES = 8_000_000
"""The most that one message carries. Dask warns of graphs over 10 MB."""

_CONNECT_SECONDS = 5
# Dask keeps a connection's last 1,000 messages for debugging, and batches travel in those.
_MESSAGES_KEPT = 8

Check = Callable[[], None]
"""Called now and then during a wait. It ends the wait by raising."""
_Work = Callable[..., Coroutine[Any, Any, Any]]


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
                raise ClusterUnavailable("the Client is closed, or has lost its Dask scheduler")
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
        self.client: Any = _connect(address)
        self._stream: Any = self.client.scheduler_comm

    @property
    def lost(self) -> bool:
        # A client that has reconnected by itself has a new stream, and has lost its tasks.
        return self.client.status != "running" or bool(self._stream.closed())

    def check(self) -> None:
        if self.lost:
            raise ClusterUnavailable(f"lost the connection to the Dask scheduler at {self.address}")

    def as_completed(
        self, work: _Work, items: Iterable[Any], width: Callable[[], int], check: Check
    ) -> Generator[tuple[Any, Any], None, None]:
        """Each item with `await work(item)`, `width()` at a time. Leaving cancels the rest."""
        finished = SimpleQueue[Any]()
        pending: dict[Any, Any] = {}
        loop, items = self.client.loop.asyncio_loop, iter(items)
        try:
            while True:
                for item in islice(items, max(0, width() - len(pending))):
                    self.check()
                    pending[answer := asyncio.run_coroutine_threadsafe(work(item), loop)] = item
                    answer.add_done_callback(finished.put)
                if not pending:
                    return
                done = None
                with suppress(Empty):
                    done = finished.get(timeout=POLL_SECONDS)
                self.check()
                check()
                if done:
                    yield pending.pop(done), done.result()
        finally:
            for answer in pending:
                answer.cancel()

    def wait(self, work: _Work, *arguments: Any, check: Check = lambda: None) -> Any:
        """`await work(*arguments)`, for a thread."""
        [(_, result)] = self.as_completed(lambda _: work(*arguments), [None], lambda: 1, check)
        return result

    def submit(
        self, name: str, call: bytes, needs: Sequence[Any] = (), workers: Any = None, **options: Any
    ) -> list[Future[Any]]:
        """Run the pickled function on the results of `needs`. The dashboard shows `name`.

        The last future is the task's. Any others carry the parts of a large `call`.
        """
        options |= {"workers": workers, "allow_other_workers": bool(workers)}
        options["fifo_timeout"] = 0  # Or a worker starts the latest of a burst of tasks first.

        def submit(name: str, *task: Any) -> Any:
            # A reused key would give a stale result.
            return self.client.submit(*task, key=f"{name}-{uuid.uuid4().hex}", **options)

        starts = range(0, len(call), PART_BYTES) if len(call) > PART_BYTES else ()
        parts = [submit("send", bytes, call[start : start + PART_BYTES]) for start in starts]
        # The scheduler unpickles every task. Left as bytes, this one does not need flowrt there.
        checked = Task(None, pickle.loads, _CHECKED_CALL)
        return [*parts, submit(name, operator.call, checked, parts or [call], *needs)]

    async def gather(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """The tasks' results, without any that were lost or cancelled."""
        for future in futures:
            if await future.exception():
                await future.result()  # It raises the error with the worker's traceback.
        if self.client.direct_to_workers:
            return list(await asyncio.shield(self.client.gather(futures, errors="skip")))
        # `Client.gather` merges requests and sends five at a time. A frozen worker can block all.
        reply = await self.request("gather", keys=[future.key for future in futures])
        return [reply["data"][future.key] for future in futures if reply["status"] == "OK"]

    async def request(self, method: str, **arguments: Any) -> Any:
        """Call a method of the scheduler."""
        return await self._retried(lambda: getattr(self.client.scheduler, method)(**arguments))

    async def run_on(self, worker: str, call: bytes) -> dict[str, Any]:
        """What the pickled function returns or raises, by address. It runs ahead of any tasks."""

        async def in_thread() -> Any:
            try:
                return await asyncio.to_thread(pickle.loads(call))
            except Exception as error:
                return error

        run = partial(self.client.run, in_thread, workers=[worker], on_error="ignore")
        return dict(await self._retried(run))

    async def _retried(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """A request has a socket of its own, which may fail while the scheduler is only busy."""
        while True:
            self.check()
            with suppress(OSError):
                return await request()
            await asyncio.sleep(POLL_SECONDS)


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
        raise ClusterUnavailable(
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
