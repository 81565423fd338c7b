"""Continuous batching: requests join and leave the running batch between its steps."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence

from flowrt.errors import Fail
from flowrt.pipelines.generation.caches import Slot
from flowrt.pipelines.generation.decoder import CHUNK, Decoder
from flowrt.pipelines.generation.request import Request


class Batch:
    """Its own thread runs the steps, and exists only while there are requests."""

    def __init__(self, decoder: Decoder, max_sequences: int) -> None:
        self._decoder, self._max_sequences = decoder, max_sequences
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._slots: dict[Request, Slot] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        _open_batches.add(self)

    def add(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self._closed:
                raise Fail("the pipeline is closed")
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._run, name="flowrt-generate", daemon=True
                )
                self._thread.start()
            self._waiting += requests

    @property
    def pending(self) -> int:
        with self._lock:
            return sum(not request.finished for request in (*self._running, *self._waiting))

    def close(self) -> None:
        """Cancel all requests, and wait for the step that is under way."""
        with self._lock:
            self._closed, thread = True, self._thread
            for request in (*self._running, *self._waiting):
                request.generation.cancel()
        if thread is not None and thread.is_alive():
            thread.join()

    def _run(self) -> None:
        while self._admit():
            self._read_prompts()
            decoding = [
                each for each in self._slots if each.generation.tokens and not each.finished
            ]
            groups: dict[object, list[Request]] = {}
            for request in decoding:
                groups.setdefault(self._decoder.group(self._slots[request]), []).append(request)
            for group in groups.values():
                self._decode(group)

    def _admit(self) -> bool:
        """Give the places of finished requests to waiting ones. False ends the thread."""
        with self._lock:
            self._running = [request for request in self._running if not request.finished]
            for request in [each for each in self._slots if each not in self._running]:
                self._decoder.finish(self._slots.pop(request))
            while self._waiting and len(self._running) < self._max_sequences:
                if not (request := self._waiting.popleft()).finished:
                    self._running.append(request)
            if not self._running:
                self._thread = None
            return bool(self._running)

    def _read_prompts(self) -> None:
        """About one chunk in all, so that a long prompt only slows the other requests' tokens."""
        budget = CHUNK
        for request in self._running:
            if budget <= 0 or request.generation.tokens or request.finished:
                continue
            try:
                budget -= self._read_chunk(request)
            except Exception as error:
                request.fail(error)

    def _read_chunk(self, request: Request) -> int:
        if (slot := self._slots.get(request)) is None:
            slot = self._decoder.start(request.prompt, request.source, self._slots.values())
            self._slots[request], request.generation.cached_tokens = slot, len(slot.tokens)
        chunk = self._decoder.next_chunk(slot, request.prompt)
        [logits] = self._decoder.run([slot], [chunk])
        if len(slot.tokens) == len(request.prompt):
            request.advance(logits)
        return len(chunk) + len(request.source)

    def _decode(self, group: Sequence[Request]) -> None:
        slots = [self._slots[request] for request in group]
        try:
            logits = self._decoder.run(slots, [each.generation.tokens[-1:] for each in group])
        except Exception as error:
            if len(group) == 1:
                group[0].fail(error)
            else:  # A failed run can be repeated, so only the requests at fault fail.
                for request in group:
                    self._decode([request])
            return
        for request, row in zip(group, logits, strict=True):
            try:
                request.advance(row)
            except Exception as error:
                request.fail(error)


_open_batches = weakref.WeakSet[Batch]()


@atexit.register
def _close_all() -> None:
    """The interpreter must not free memory that a kernel is still using."""
    for batch in list(_open_batches):
        batch.close()
