"""One request, as its caller sees it (`Generation`) and as the batch advances it (`Request`)."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, Self

from flowrt.pipelines.generation.sampling import Sampler
from flowrt.pipelines.generation.settings import Settings
from flowrt.pipelines.generation.text import Detokenizer, StopStrings
from flowrt_kernels.dtypes import Array

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Generation:
    """Text that is being generated. `for` and `async for` give its pieces, from the first.

    Any thread may read or cancel it. Leaving a `with` block cancels it.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        """The prompt's tokens that an earlier request had computed."""
        self.tokens: list[int] = []
        """The new tokens so far, with the stop token if one ended them."""
        self.finish_reason: FinishReason | None = None
        self._pieces: list[str] = []
        self._error: Exception | None = None
        self._listeners: set[Callable[[], object]] = set()
        self._lock = threading.RLock()
        self._finished = threading.Event()

    @property
    def new_tokens(self) -> int:
        return len(self.tokens)

    def result(self) -> str:
        """Wait for the end, and give the whole text."""
        self._finished.wait()
        return "".join(self)

    def cancel(self) -> None:
        self._publish("", "cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[str]:
        changed = threading.Event()
        with self._listening(changed.set):
            for piece in self._read():
                if piece:
                    yield piece
                else:
                    changed.wait()
                    changed.clear()

    async def __aiter__(self) -> AsyncIterator[str]:
        import asyncio

        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        with self._listening(wake):
            for piece in self._read():
                if piece:
                    yield piece
                else:
                    await changed.wait()
                    changed.clear()

    def _read(self) -> Iterator[str]:
        """The pieces, and "" whenever the reader must wait for more."""
        count = 0
        while self.finish_reason is None or count < len(self._pieces):
            ready = self._pieces[count:]
            count += len(ready)
            yield from ready or [""]
        if self._error is not None:
            raise self._error

    @contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.discard(listener)

    def _publish(
        self, piece: str, reason: FinishReason | None = None, error: Exception | None = None
    ) -> None:
        with self._lock:
            if self.finish_reason is not None:
                return
            # Readers take no lock, so the reason is set last.
            self._pieces += [piece] if piece else []
            self._error, self.finish_reason = error, reason
        if reason is not None:
            self._finished.set()
        for listener in self._listeners.copy():
            listener()


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        decode: Callable[[Sequence[int]], str],
        banned: Sequence[int] = (),
        source: Sequence[int] = (),
    ) -> None:
        """The decoder continues `prompt`. `source` is for the encoder, if there is one."""
        self.prompt, self.source = prompt, source
        self.generation = Generation(len(source or prompt))
        self._settings, self._banned = settings, tuple(banned)
        self._sampler = Sampler(settings, prompt)
        self._text = Detokenizer(decode, prompt)
        self._stops = StopStrings(settings.stop)
        if not settings.max_new_tokens:
            self.generation._publish("", "length")

    @property
    def finished(self) -> bool:
        return self.generation.finish_reason is not None

    def advance(self, logits: Array) -> None:
        """Choose the next token, and publish the text that is now certain."""
        settings, tokens = self._settings, self.generation.tokens
        too_early = len(tokens) < settings.min_new_tokens
        token = self._sampler.choose(logits, self._banned + settings.stop_tokens * too_early)
        tokens.append(token)
        stopped = token in settings.stop_tokens
        ends = stopped or len(tokens) == settings.max_new_tokens
        piece = "" if stopped else self._text.add(token)
        piece += self._text.rest() if ends else ""
        if not too_early:
            piece = self._stops.add(piece)
        if stopped or self._stops.found:
            self.generation._publish(piece + self._stops.held, "stop")
        elif ends:
            self.generation._publish(piece + self._stops.held, "length")
        elif piece:
            self.generation._publish(piece)

    def fail(self, error: Exception) -> None:
        self.generation._publish("", "error", error)
