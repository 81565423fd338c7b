"""What a request may ask for, checked before it meets any other request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from flowrt.display.names import shorten
from flowrt.errors import InvalidArgument

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

# The type of each number, and its least and greatest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 0, math.inf),
    "min_new_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1000),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "seed": (int, -math.inf, math.inf),
    "repetition_penalty": (float, 0.001, 1000),
    "presence_penalty": (float, -1000, 1000),
    "frequency_penalty": (float, -1000, 1000),
}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()


SETTING_NAMES = frozenset(field.name for field in fields(Settings))


def checked_settings(given: Mapping[str, Any]) -> Settings:
    values = {name: _number(name, given[name], *_RANGES[name]) for name in _RANGES if name in given}
    if "top_k" in values or "top_p" in values:
        values.setdefault("temperature", 1.0)
    least = values.get("min_new_tokens", 0)
    values.setdefault("max_new_tokens", max(least, Settings.max_new_tokens))
    stop, tokens = _listed("stop", given), _listed("stop_tokens", given)
    for text in stop:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            raise _refusal("each stop", f"text of 1 to {MAX_STOP_LENGTH:,} characters", text)
    ids = tuple(_number("each stop token", token, int, 0, math.inf) for token in tokens)
    return Settings(**values, stop=stop, stop_tokens=ids)


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    fits: bool = type(value) is not bool and isinstance(value, Integral if kind is int else Real)
    if fits and least <= value <= most:
        return kind(value)
    lower = f" from {least}" if least > -math.inf else ""
    upper = f" to {most}" if most < math.inf else ""
    raise _refusal(name, f"a {'whole ' * (kind is int)}number{lower}{upper}", value)


def _listed(name: str, given: Mapping[str, Any]) -> tuple[Any, ...]:
    value = given.get(name, ())
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(items) > MAX_STOPS:
        raise InvalidArgument(f"{name} may have at most {MAX_STOPS} items, got {len(items):,}")
    return items


def _refusal(name: str, wanted: str, value: object) -> InvalidArgument:
    return InvalidArgument(f"{name} must be {wanted}, got {shorten(repr(value), 60)}")
