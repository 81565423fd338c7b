"""The choices that decide a plan, frozen when a session is made."""

from dataclasses import dataclass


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
    """The path of a wafer profile."""
    wafer_dtype: str = "float32"
    kernels: str = "vector"
    """Or "numpy", for the plain operators on the CPU."""
