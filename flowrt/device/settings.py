"""The choices that decide a plan, frozen when a session is made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    stages: int = 1
    placement: tuple[tuple[str, str], ...] = ()
    """Node-name patterns with their devices. Of several that match, the last wins."""
    optimize: bool = True
    """False runs the model as written, with no rewrites."""
    disabled_rewrites: frozenset[str] = frozenset()
    strict_math: bool = False
    fabric: str | None = None
    """This and `wafer_dtype` are the defaults for the wafer's options of the same names."""
    wafer_dtype: str = "float32"
    kernels: str = "vector"
    """Or "numpy", for the plain operators on the CPU."""
    precision: str = "float32"
    """Or "int8" or "bfloat16", for the CPU's large products of float32 weights."""
    backend_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """The options that were given for each back end, by its name."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """In the settings that a back end's factory gets: its own entry of `backend_options`."""
    stage_bytes: float = math.inf
    """The weights that one stage should not exceed."""
