"""The client's side of the one way that weights travel: it sends what a worker asks for.

The scheduler only relays the bytes, so neither it nor the client ever holds the whole model.
"""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from flowrt.errors import Fail
from flowrt.graph import Weight
from flowrt.schedule import serialization
from flowrt.schedule.cluster.connection import PART_BYTES, Check, Connection
from flowrt.schedule.cluster.downloads import Piece, Reference, receive, release, topic_of
from flowrt.schedule.cluster.workers import Workers
from flowrt.schedule.local.pool import Pool
from flowrt_kernels.dtypes import STRING
from flowrt_kernels.specs import MAX_CONTENT

_UPLOADS_AT_ONCE = 4


class Upload:
    """A pickled value, with its large weights set aside. Workers can get it while this lives."""

    def __init__(self, value: object, client: str) -> None:
        self.reference = Reference(client, uuid.uuid4().hex)
        self._weights: dict[str, Weight] = {}
        payload = serialization.dumps(value, self._set_aside)
        self._header = pickle.dumps((payload, {k: w.nbytes for k, w in self._weights.items()}))

    def parts(self, keys: Sequence[str]) -> Iterator[list[Piece]]:
        """These weights, read one at a time. The reference's own key stands for the pickle."""
        part: list[Piece] = []
        room = PART_BYTES
        for key in keys:
            weight, sent = self._weights.get(key), 0
            content = weight.read().reshape(-1).view(np.uint8).data if weight else self._header
            while sent < len(content):
                part.append(Piece(key, len(content), sent, bytes(content[sent : sent + room])))
                sent, room = sent + len(part[-1].content), room - len(part[-1].content)
                if not room:
                    yield part
                    part, room = [], PART_BYTES
        if part:
            yield part

    def _set_aside(self, item: object) -> object:
        if not isinstance(item, Weight) or item.size <= MAX_CONTENT or item.dtype == STRING:
            return None
        if item.quantized:  # It is pickled as its codes, which are set aside in turn.
            return None
        self._weights[item.key] = item
        return item.key, item.dtype, item.shape


class Uploads:
    def __init__(self, connection: Connection, workers: Workers) -> None:
        self._connection, self._workers = connection, workers
        self._client = str(connection.client.id)
        self._offered: WeakValueDictionary[str, Upload] = WeakValueDictionary()
        self._under_way: set[tuple[str, ...]] = set()
        self._served: set[str] = set()
        self._pool = Pool("flowrt-upload", _UPLOADS_AT_ONCE)
        connection.client.subscribe_topic(topic_of(self._client), self._on_request)

    def offer(self, value: object) -> Upload:
        upload = Upload(value, self._client)
        self._offered[upload.reference.key] = upload
        return upload

    def close(self, check: Check) -> None:
        """Have the workers free everything now. Any that miss this see the client leave."""
        self._pool.close()
        with suppress(Fail, TimeoutError):
            present = self._served & self._workers.all(check).keys()
            self._workers.ask(partial(release, self._client), present, check)

    def _on_request(self, event: tuple[float, dict[str, Any]]) -> None:
        """This runs on the client's event loop, which must not wait."""
        worker, key, wanted = (event[1][name] for name in ("worker", "key", "wanted"))
        # A worker repeats its request until it is answered.
        if (
            request := (worker, key, "pickle" if key in wanted else "weights")
        ) not in self._under_way:
            self._under_way.add(request)
            self._served.add(worker)
            self._pool.submit(partial(self._answer, request, wanted))

    def _answer(self, request: tuple[str, ...], wanted: Sequence[str]) -> None:
        worker, key, _ = request

        def send(content: list[Piece] | Exception) -> bool:
            call = partial(receive, worker, Reference(self._client, key), content)
            answer = self._workers.ask(call, [worker], lambda: None).get(worker, False)
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
            return answer is True

        try:
            if (upload := self._offered.get(key)) is None:
                raise Fail("the session is closed, or the job has ended")
            all(map(send, upload.parts(wanted)))
        except Exception as error:
            with suppress(Exception):
                send(error)
        finally:
            self._under_way.discard(request)
