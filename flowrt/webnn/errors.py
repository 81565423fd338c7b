"""Errors that are both flowrt's own and the ValueError or RuntimeError that pywebnn raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowrt import errors


class BadValue(errors.InvalidArgument, ValueError):
    pass


class BadState(errors.Fail, RuntimeError):
    pass


class NoBackend(errors.NotImplemented, RuntimeError):
    pass


@contextmanager
def during(action: str) -> Iterator[None]:
    """Say which call a ValueError arose in."""
    try:
        yield
    except ValueError as error:
        raise BadValue(f"{action}: {error}") from None
