"""The client's side of the one way that weights travel: it sends what a worker asks for.

The scheduler only relays the bytes, so neither it nor the client ever holds the whole model.
"""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from flowrt.errors import Fail
from flowrt.graph.weights import WeightStore
from flowrt.schedule.cluster.connection import PART_BYTES, Connection
from flowrt.schedule.cluster.downloads import Reference, receive, release, topic_of
from flowrt.schedule.cluster.workers import Workers
from flowrt.schedule.local.pool import Pool
from flowrt.schedule.weight_streams import Piece, WeightStream

_UPLOADS_AT_ONCE = 4
_CLOSE_SECONDS = 5


class Uploads:
    def __init__(self, connection: Connection, workers: Workers) -> None:
        self._connection, self._workers = connection, workers
        self._client = str(connection.client.id)
        self._offered: dict[str, WeightStream] = {}
        self._under_way: set[tuple[str, str, bool]] = set()
        self._served: set[str] = set()
        self._pool = Pool("flowrt-upload", _UPLOADS_AT_ONCE)
        connection.client.subscribe_topic(topic_of(self._client), self._on_request)

    def offer(self, make: Callable[[WeightStore], Any], device: str, owner: object) -> Reference:
        """Workers can download the function for as long as `owner` lives."""
        stream = WeightStream(make)
        self._offered[stream.key] = stream
        weakref.finalize(owner, self._offered.pop, stream.key).atexit = False
        return Reference(self._client, stream.key, device)

    def close(self) -> None:
        """Have the workers free everything now. Any that miss this see the client leave."""
        self._pool.close()
        with suppress(Fail, TimeoutError):
            self._connection.wait(self._free_weights)

    async def _free_weights(self) -> None:
        async with asyncio.timeout(_CLOSE_SECONDS):
            await self._workers.refresh()
            free, present = partial(release, self._client), self._served & {*self._workers.known}
            await asyncio.gather(*(self._workers.ask(worker, free) for worker in present))

    def _on_request(self, event: tuple[float, dict[str, Any]]) -> None:
        """This runs on the client's event loop, which must not wait."""
        worker, key, wanted = (event[1][name] for name in ("worker", "key", "wanted"))
        request = worker, key, key in wanted
        if request not in self._under_way:  # A worker repeats its request until it is answered.
            self._under_way.add(request)
            self._served.add(worker)
            self._pool.submit(partial(self._answer, request, wanted))

    def _answer(self, request: tuple[str, str, bool], wanted: Sequence[str]) -> None:
        worker, key, _ = request

        def send(content: list[Piece] | Exception) -> bool:
            call = partial(receive, worker, self._client, key, content)
            answer = self._connection.wait(self._workers.ask, worker, call)
            if isinstance(answer, Exception):
                raise Fail(f"the worker at {worker} cannot store the weights: {answer}")
            return answer is True

        try:
            if (stream := self._offered.get(key)) is None:
                raise Fail("the session is closed, or the job has ended")
            all(map(send, stream.parts(wanted, PART_BYTES)))
        except Exception as error:
            with suppress(Exception):
                send(error)
        finally:
            self._under_way.discard(request)
