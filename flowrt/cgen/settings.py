"""The options of `flowrt export-c`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Storage(StrEnum):
    INLINE = "inline"
    SOURCE = "source"
    BINARY = "binary"


class Accumulation(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


@dataclass(frozen=True)
class Settings:
    dims: Mapping[str, int] = field(default_factory=dict)
    weights: Storage = Storage.INLINE
    accumulate: Accumulation = Accumulation.FLOAT32
    testbench: bool = False
    name: str | None = None
    """What the C names begin with. By default it comes from the file's name."""
