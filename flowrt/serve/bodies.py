"""Read a request's body within the limits, and turn its JSON into a checked object."""

import asyncio
import codecs
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from flowrt.errors import InvalidArgument
from flowrt.serve.failures import overloaded, quoted
from flowrt.serve.limits import Limits

_WINDOW_BITS = {"gzip": zlib.MAX_WBITS + 16, "deflate": zlib.MAX_WBITS}


class Body(BaseModel):
    """The fields of a JSON body. No value changes its type, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)


_Body = TypeVar("_Body", bound=Body)


class BodyReader:
    """Counts the bytes of every body until its request is answered."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._room = max(limits.held_bytes, limits.body_bytes)

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytes]:
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._check(size, size - held)
            self._room -= size - held
            held = size

        # Only bytes that have arrived are held, or headers alone could fill the server.
        stated = header_number(request, "Content-Length") or 0
        self._check(stated, stated)
        try:
            body = self._decompressed(await self._receive(request, hold), request)
            hold(len(body))
            yield body
        finally:
            self._room += held

    async def discard(self, request: Request) -> None:
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(self._limits.body_seconds):
                async for _ in request.stream():
                    pass

    def _check(self, size: int, more: int) -> None:
        if size > (limit := self._limits.body_bytes):
            raise HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
        if more > self._room:
            raise overloaded("the requests under way take all the memory set aside for bodies")

    async def _receive(self, request: Request, hold: Callable[[int], None]) -> bytes:
        chunks, size, seconds = [], 0, self._limits.body_seconds
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    hold(size := size + len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            message = f"only {size:,} bytes of the body arrived within {seconds} s"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        return b"".join(chunks)

    def _decompressed(self, body: bytes, request: Request) -> bytes:
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding == "identity":
            return body
        if encoding not in _WINDOW_BITS:
            message = f"Content-Encoding must be gzip or deflate, got {quoted(encoding)}"
            raise HTTPException(415, message)
        stream = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            plain = stream.decompress(body, self._limits.body_bytes + 1)
        except zlib.error as error:
            raise InvalidArgument(f"the body is not {encoding} data: {error}") from None
        self._check(len(plain), 0)
        if not stream.eof or stream.unused_data:
            raise InvalidArgument(f"the body is not exactly one whole {encoding} stream")
        return plain


def header_number(request: Request, name: str) -> int | None:
    if (text := request.headers.get(name)) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise InvalidArgument(f"the header {name} must be a number of bytes, got {quoted(text)}")
    return int(text)


def read_json(text: bytes | str, what: str = "the body") -> Any:
    """NaN and Infinity are numbers. The parser refuses more than 200 levels of nesting."""
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8) if isinstance(text, bytes) else text)
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "nested more than 200 levels deep")
        raise InvalidArgument(f"{what} is not valid JSON: {cause}") from None


def read_object(body: bytes) -> dict[str, Any]:
    if not isinstance(fields := read_json(body), dict):
        raise InvalidArgument("the body must be a JSON object")
    return fields


def parse(form: type[_Body], body: bytes) -> _Body:
    try:
        return form.model_validate(read_object(body))
    except ValidationError as error:
        raise InvalidArgument(first_fault(error)) from None


def first_fault(error: ValidationError) -> str:
    """As in "field 'inputs.0.shape': input should be a valid list"."""
    fault = error.errors(include_url=False, include_input=False)[0]
    place, message = ".".join(map(str, fault["loc"])), fault["msg"]
    return f"field {quoted(place)}: {message[:1].lower()}{message[1:]}"
