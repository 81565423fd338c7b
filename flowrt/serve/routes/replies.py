"""What all routes share: the key, the body, a client that leaves, and replies in JSON."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from flowrt.serve.bodies import BodyReader
from flowrt.serve.failures import explain
from flowrt.serve.models.base import ServedModel
from flowrt.serve.models.values import dump_json

_Result = TypeVar("_Result")


def plain_error(status: int, message: str) -> dict[str, Any]:
    return {"error": message}


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[Request, bytes], Awaitable[Response]]
    """Takes the request and its body."""
    error_form: Callable[[int, str], Any] = plain_error
    needs_key: bool = True
    model: Callable[[Request], ServedModel | None] = lambda request: None
    """The model that a request is for, if that is known without its body."""


class Endpoint:
    """The ASGI app of one operation."""

    def __init__(self, operation: Operation, bodies: BodyReader, api_key: str | None) -> None:
        self._operation, self._bodies = operation, bodies
        self._key = api_key if operation.needs_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._admit(request)
        except Exception as error:
            await self._refuse(request, error_reply(error, self._operation.error_form), send)
            return
        try:
            response = await self._answer(request)
        except Exception as error:
            response = error_reply(error, self._operation.error_form)
        await response(scope, receive, send)

    def _admit(self, request: Request) -> None:
        if self._key is not None:
            _check_key(request, self._key)
        if model := self._operation.model(request):
            try:
                model.check_room()
            except HTTPException:
                with model.statistics.measuring():
                    raise

    async def _refuse(self, request: Request, reply: Response, send: Send) -> None:
        """Closing a connection with a body unread resets it, and the client loses the reply."""
        start = {"status": reply.status_code, "headers": reply.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": reply.body, "more_body": True})
        wish = request.headers.get("Connection", "").lower()
        if "close" in wish or request.scope.get("http_version") == "1.0":
            await self._bodies.discard(request)
        await send({"type": "http.response.body"})

    async def _answer(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._operation.handler(request, b"")
        async with self._bodies.reading(request) as body:
            return await while_connected(self._operation.handler(request, body), request.receive)


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
    if scheme.lower() != "bearer" or not is_right:
        message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def while_connected(work: Awaitable[_Result], receive: Receive) -> _Result:
    """If the client leaves, cancel the work and raise ClientDisconnect."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with deadline:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


def json_reply(
    content: Any, headers: Mapping[str, str] | None = None, status: int = 200
) -> Response:
    return Response(dump_json(content), status, headers, "application/json")


def error_reply(error: Exception, form: Callable[[int, str], Any] = plain_error) -> Response:
    status, message = explain(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_reply(form(status, message), headers, status)
