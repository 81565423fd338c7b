"""`Generate`: checks and tokenizes each request, and hands it to the running batch."""

import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowrt.api.options import SessionOptions, whole_number
from flowrt.api.session import InferenceSession
from flowrt.errors import Fail, InvalidArgument
from flowrt.graph.model import Model
from flowrt.pipelines.base import Pipeline
from flowrt.pipelines.columns import BadRow, Columns
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.generation.batch import Batch
from flowrt.pipelines.generation.config import read_config
from flowrt.pipelines.generation.decoder import Decoder
from flowrt.pipelines.generation.layouts import load_models
from flowrt.pipelines.generation.request import Generation, Request
from flowrt.pipelines.generation.settings import SETTING_NAMES, Settings, checked_settings
from flowrt.pipelines.generation.templates import MAX_CHARACTERS, ChatTemplate, find_template
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt.schedule.local.runner import LocalRunner
from flowrt_kernels.locks import ForkSafeLock

Prompt = str | Sequence[Mapping[str, Any]]

_USUAL_CONTEXT = 2048
_CHARACTERS_PER_TOKEN = 8  # Few texts have more.


class PromptTooLong(InvalidArgument):
    """The model's context cannot hold the prompt."""


class Generate(Pipeline):
    """Continues a text, or answers a list of messages. All callers' requests decode together."""

    gives = ("text",)
    _list_columns = ("messages",)

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFolder,
        options: SessionOptions | None = None,
        *,
        file: str | None = None,
        max_sequences: int = 16,
        context_length: int | None = None,
        chat_template: str | None = None,
        **settings: Any,
    ) -> None:
        """`context_length` and `chat_template` override the folder's own."""
        if not isinstance(model, str | os.PathLike | ModelFolder):
            raise InvalidArgument("generate needs a model's folder, which holds its tokenizer")
        self.settings = {}
        self._call_settings(settings)
        self.max_sequences = whole_number("max_sequences", max_sequences, least=1)
        self.rows_at_once = 8 * self.max_sequences
        folder, options = ModelFolder.open(model), options or SessionOptions()
        self.tokenizer = Tokenizer(folder)
        self._config = config = read_config(folder, self.tokenizer)
        known = config.context_length if context_length is None else context_length
        self.context_length = whole_number("context_length", known or _USUAL_CONTEXT, least=2)
        template = chat_template or find_template(folder, self.tokenizer)
        self._template = ChatTemplate(template, self.tokenizer) if template else None
        self._layout, decoder, first, encoder = load_models(folder, file, config, options)
        if encoder and not config.start_tokens:
            raise InvalidArgument(f"{folder.where('config.json')} has no decoder_start_token_id")
        super().__init__(decoder, options, **settings)
        self.folder, self.reads = folder, ("text",)
        self._first, self._encoder = (
            _local_session(each, options) if each else None for each in (first, encoder)
        )
        self._reset()
        if not known:
            self._warn(
                "%r states no context length, so context_length=%d", str(folder), _USUAL_CONTEXT
            )
        for notice in self._layout.notices:
            self._warn("this decoder is slower than it could be: %s", notice)

    def _reset(self) -> None:
        self._lock = ForkSafeLock()
        self._batches: dict[int, Batch] = {}
        self._closed = False

    def __getstate__(self) -> dict[str, Any]:
        local = "_lock", "_batches", "_closed"
        return {name: value for name, value in super().__getstate__().items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @property
    def _batch(self) -> Batch:
        """This process's own, since a forked child does not have its parent's thread."""
        with self._lock:
            if self._closed:
                raise Fail("the pipeline is closed")
            if os.getpid() not in self._batches:
                session = self.session
                if not isinstance(session._runner, LocalRunner):
                    session = _local_session(session._engine.model, session.get_session_options())
                decoder = Decoder(self._layout, session, self._first, self._encoder)
                self._batches = {os.getpid(): Batch(decoder, self.max_sequences)}
            return self._batches[os.getpid()]

    @property
    def _setting_names(self) -> frozenset[str]:
        return SETTING_NAMES

    def _call_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        settings = super()._call_settings(given)
        checked_settings(settings)  # A bad value must fail a job, and not each of its rows.
        return settings

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def _merge_refusal(self) -> str | None:
        return "; ".join(self._layout.notices) if self._layout.batching == "none" else None

    @property
    def pending(self) -> int:
        """The number of requests that are running or waiting."""
        batch = self._batches.get(os.getpid())
        return batch.pending if batch else 0

    def _column_choices(self) -> Sequence[Sequence[str]]:
        return [("text",), ("messages",)]

    def submit(self, prompt: Prompt, **settings: Any) -> Generation:
        """Queue a request and return at once. Bad input raises here, in the caller's thread."""
        request = self._request(prompt, checked_settings(self._call_settings(settings)))
        self._batch.add([request])
        return request.generation

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """The new text, piece by piece. Closing or dropping the iterator ends the request."""
        request = self._request(prompt, checked_settings(self._call_settings(settings)))

        def pieces() -> Generator[str, None, None]:
            with request.generation as generation:
                self._batch.add([request])
                yield from generation
                _require_complete(generation)

        return pieces()

    def compute(self, columns: Columns, **settings: Any) -> Mapping[str, Any]:
        checked, requests = checked_settings(settings), []
        column = "text" if "text" in columns else "messages"
        for row, prompt in enumerate(columns[column]):
            try:
                if column == "messages" and isinstance(prompt, str):
                    raise InvalidArgument("messages must be a list of messages, got text")
                requests.append(self._request(prompt, checked))
            except InvalidArgument as error:
                raise BadRow(str(error), row) from None
        try:
            self._batch.add(requests)
            texts = [request.generation.result() for request in requests]
            for request in requests:
                _require_complete(request.generation)
            return {"text": texts}
        finally:
            for request in requests:
                request.generation.cancel()

    def warm_up(self) -> bool:
        """Run prompts of several lengths together, so that the kernels are compiled."""
        self(
            ["a " * min(n, self.context_length // 4) for n in (32, 2)],
            max_new_tokens=3,
            min_new_tokens=3,
        )
        return True

    def close(self) -> None:
        """Cancel all requests, and free the cache and the weights."""
        with self._lock:
            batch, self._batches, self._closed = self._batches.get(os.getpid()), {}, True
        if batch:
            batch.close()
        if self._template is not None:
            self._template.close()
        for session in filter(None, (self._first, self._encoder)):
            session.close()
        super().close()

    def _request(self, prompt: Any, settings: Settings) -> Request:
        tokens, config = self._tokenize(prompt), self._config
        start, source = (config.start_tokens, tokens) if self._encoder else (tokens, [])
        room = self.context_length - len(start)
        if room < 1 or len(source) > self.context_length:
            raise PromptTooLong(
                f"the prompt has {len(tokens):,} tokens, but the model's context holds "
                f"{self.context_length:,}{'' if source else ', new tokens included'}"
            )
        settings = replace(
            settings,
            max_new_tokens=min(settings.max_new_tokens, room),
            stop_tokens=settings.stop_tokens + config.stop_tokens,
        )
        return Request(start, settings, self.tokenizer.decode, config.banned_tokens, source)

    def _tokenize(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > MAX_CHARACTERS:
                raise InvalidArgument(f"the prompt is over {MAX_CHARACTERS:,} characters")
            tokens = self._encode(prompt, special=True)
        elif isinstance(prompt, Mapping) and "role" in prompt:
            raise InvalidArgument(
                "a prompt must be text or a list of messages, got one message; "
                "a call takes a list of prompts, so pass one conversation as [messages]"
            )
        elif not isinstance(prompt, list | tuple | np.ndarray):
            got = "null" if prompt is None else type(prompt).__name__
            raise InvalidArgument(f"a prompt must be text or a list of messages, got {got}")
        elif self._template is None:
            raise InvalidArgument("the model has no chat template, so its prompt must be text")
        else:  # The template writes the special tokens itself.
            tokens = self._encode(self._template.render(prompt), special=False)
        if not tokens:
            raise InvalidArgument("the prompt is empty, so there is nothing to continue")
        return tokens

    def _encode(self, text: str, special: bool) -> list[int]:
        """A megabyte takes a second to tokenize, so the start of a long text is tried first."""
        most = 2 * self.context_length  # Cutting a text may change its last few tokens.
        start = text[: _CHARACTERS_PER_TOKEN * most]
        if start != text and len(self.tokenizer.encode(start)) > most:
            raise PromptTooLong(
                f"the prompt has over {most:,} tokens in its {len(text):,} characters, "
                f"but the model's context holds {self.context_length:,}"
            )
        return self.tokenizer.encode(text, special=special)


def _require_complete(generation: Generation) -> None:
    """A caller that gets only the text could not tell that closing cut it short."""
    if generation.finish_reason == "cancelled":
        raise Fail("the pipeline was closed before the text was complete")


def _local_session(model: Model, options: SessionOptions) -> InferenceSession:
    """A cache stays in the process that decodes. A cluster gets whole rows of a data set."""
    local = options._snapshot()
    local.scheduler = "threads"
    return InferenceSession(model, local)
