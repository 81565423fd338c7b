"""OpenAI's completions and chat completions, whole or as a stream of events."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, ClassVar

from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from flowrt.errors import InvalidArgument
from flowrt.pipelines.generation import Generation
from flowrt.serve.bodies import Body, parse
from flowrt.serve.catalog import Catalog
from flowrt.serve.failures import explain
from flowrt.serve.models.generator import Prompt, ServedGenerator, whole_text
from flowrt.serve.models.values import dump_json
from flowrt.serve.routes.openai import openai_error, texts_of
from flowrt.serve.routes.replies import Operation, json_reply, while_connected

_Json = dict[str, Any]

# The pipeline checks these. OpenAI has no top_k or repetition_penalty, but other servers do.
_SETTINGS = "temperature top_p top_k stop presence_penalty frequency_penalty repetition_penalty"
# Fields that would change the answer, each with the value that does not.
_UNSUPPORTED: _Json = {
    "best_of": 1,
    "echo": False,
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "response_format": {"type": "text"},
    "suffix": "",
    "tools": [],
}


class _StreamOptions(Body):
    include_usage: bool | None = None


class _Completion(Body):
    """A request for /v1/completions, which also knows the form of its replies."""

    model_config = ConfigDict(extra="allow")
    ID: ClassVar[str] = "cmpl"
    WHOLE: ClassVar[str] = "text_completion"
    CHUNK: ClassVar[str] = "text_completion"

    model: str | None = None
    prompt: Any = None
    n: int | None = Field(None, ge=1, le=128)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def sources(self) -> Sequence[Any]:
        return texts_of("prompt", self.prompt)

    def prompts(self) -> list[Prompt]:
        """One for each choice. With a seed, the choices of one prompt still differ."""
        others = self.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            value = others.get(name)
            # 0 equals False, but `logprobs: 0` asks for the chosen tokens' own.
            if value is not None and (value != harmless or type(value) is not type(harmless)):
                raise InvalidArgument(f"field {name!r} is not supported")
        settings = {name: others.get(name) for name in _SETTINGS.split()} | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "min_new_tokens": self.min_tokens,
        }
        seeds = [None if self.seed is None else self.seed + i for i in range(self.n or 1)]
        return [(each, settings | {"seed": seed}) for each in self.sources() for seed in seeds]

    def whole(self, text: str) -> _Json:
        return {"text": text}

    def piece(self, text: str) -> _Json:
        return {"text": text}

    def opening(self) -> _Json | None:
        return None


class _Chat(_Completion):
    ID: ClassVar[str] = "chatcmpl"
    WHOLE: ClassVar[str] = "chat.completion"
    CHUNK: ClassVar[str] = "chat.completion.chunk"

    messages: list[Any]

    def sources(self) -> Sequence[Any]:
        return [self.messages]

    def whole(self, text: str) -> _Json:
        return {"message": {"role": "assistant", "content": text}}

    def piece(self, text: str) -> _Json:
        return {"delta": {"content": text} if text else {}}

    def opening(self) -> _Json | None:
        return {"delta": {"role": "assistant", "content": ""}}


class CompletionRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        model = self._catalog.only_for("generate")
        return [
            Operation("POST", "/v1/completions", self.complete, openai_error, model=model),
            Operation("POST", "/v1/chat/completions", self.chat, openai_error, model=model),
        ]

    async def complete(self, request: Request, body: bytes) -> Response:
        return await self._answer(parse(_Completion, body))

    async def chat(self, request: Request, body: bytes) -> Response:
        return await self._answer(parse(_Chat, body))

    async def _answer(self, asked: _Completion) -> Response:
        model = self._catalog.for_task(asked.model, ServedGenerator, "generate")
        identity = f"{asked.ID}-{uuid.uuid4().hex}"
        head = {"id": identity, "created": int(time.time()), "model": model.name}
        if asked.stream:
            chunks = _chunks(model, asked, head | {"object": asked.CHUNK})
            await anext(chunks)
            return _EventStream(chunks)
        with model.statistics.measuring():
            async with model.generating(_admitted(model, asked)) as generations:
                choices = [
                    _choice(index, asked.whole(await whole_text(each)), each.finish_reason)
                    for index, each in enumerate(generations)
                ]
        usage = _usage(generations, asked)
        return json_reply(head | {"object": asked.WHOLE, "choices": choices, "usage": usage})


def _admitted(model: ServedGenerator, asked: _Completion) -> list[Prompt]:
    model.check_room(len(asked.sources()) * (asked.n or 1))
    return asked.prompts()


async def _chunks(
    model: ServedGenerator, asked: _Completion, head: _Json
) -> AsyncGenerator[_Json, None]:
    """The first item is empty. It comes once the request is accepted, so a refusal has a status."""
    with model.statistics.measuring():
        async with model.generating(_admitted(model, asked)) as generations:
            yield {}
            for index, generation in enumerate(generations):
                if opening := asked.opening():
                    yield head | {"choices": [_choice(index, opening)]}
                async for text in generation:
                    yield head | {"choices": [_choice(index, asked.piece(text))]}
                last = _choice(index, asked.piece(""), generation.finish_reason)
                yield head | {"choices": [last]}
    if asked.stream_options and asked.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(generations, asked)}


def _choice(index: int, content: _Json, finish_reason: str | None = None) -> _Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(generations: Sequence[Generation], asked: _Completion) -> _Json:
    """A prompt counts once, however many choices it has."""
    firsts = generations[:: asked.n or 1]
    prompt = sum(each.prompt_tokens for each in firsts)
    new = sum(each.new_tokens for each in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }


class _EventStream(StreamingResponse):
    """Server-sent events. However the stream ends, the chunks' generator is closed at once."""

    def __init__(self, chunks: AsyncGenerator[_Json, None]) -> None:
        # The second header keeps nginx from holding events back.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self._chunks, self._events = chunks, _events(chunks)
        super().__init__(self._events, 200, headers, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks), aclosing(self._events):
            with suppress(ClientDisconnect, OSError):
                await while_connected(self.stream_response(send), receive)


async def _events(chunks: AsyncGenerator[_Json, None]) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in chunks:
            yield b"data: %b\n\n" % dump_json(chunk)
    except Exception as error:
        yield b"data: %b\n\n" % dump_json(openai_error(*explain(error)))
    yield b"data: [DONE]\n\n"
