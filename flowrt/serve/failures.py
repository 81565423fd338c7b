"""What a client is told when its request fails: the cause if it is theirs, and otherwise nothing.

A fault of the server's own may name its files, so only the log gets that message.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flowrt.display.names import shorten
from flowrt.errors import ClusterUnavailable, Fail, InvalidArgument, NodeFailure

_log = logging.getLogger("flowrt")

CLIENT_LEFT = 499
"""The status that nginx made usual for a request whose client did not wait."""

_LONGEST_NAME = 80
_LONGEST_MESSAGE = 2000


def status_of(error: BaseException) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, ClientDisconnect | asyncio.CancelledError | GeneratorExit):
        return CLIENT_LEFT
    if isinstance(error, ClusterUnavailable):
        return 503
    causes = [*_causes(error)]
    if any(isinstance(cause, OSError) and cause.filename for cause in causes):
        return 500
    too_large = isinstance(error, Fail) and any(isinstance(c, MemoryError) for c in causes)
    # A node of a model that has loaded fails on what it is fed, such as an index out of range.
    return 400 if too_large or isinstance(error, InvalidArgument | NodeFailure) else 500


def explain(error: Exception) -> tuple[int, str]:
    """The status and the message for the client. Logs what the client may not see."""
    status = status_of(error)
    if isinstance(error, HTTPException):
        return status, error.detail
    if status < 500:
        return status, shorten(str(error), _LONGEST_MESSAGE)
    if status == 503:
        _log.error("a request failed: %s", error)
        return status, "the cluster cannot be reached, or has no workers; try again later"
    _log.error("a request failed: %s: %s", type(error).__name__, error, exc_info=error)
    return status, "the server could not run the request; its log has the cause"


def overloaded(cause: str) -> HTTPException:
    return HTTPException(429, f"{cause}; try again later", {"Retry-After": "1"})


def quoted(name: object) -> str:
    """A name from a request, fit for a message."""
    return shorten(repr(name), _LONGEST_NAME)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
