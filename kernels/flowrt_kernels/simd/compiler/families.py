"""Families of processors, so that a cache made on one machine can serve others.

The kernels' source and their instructions depend only on the features named here. So the code
for a family differs from that for one of its members only in how LLVM tunes it.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Family(NamedTuple):
    architecture: str
    cpu: str
    """LLVM's name for the oldest member."""
    features: frozenset[str]

    def plus(self, features: str) -> "Family":
        return self._replace(features=self.features | set(features.split()))


X86, ARM = "x86_64", "aarch64"

_SSE4 = Family(X86, "x86-64", frozenset()).plus("sse2 sse3 ssse3 sse4.1 sse4.2 popcnt cx16")
_AVX2 = _SSE4._replace(cpu="x86-64-v3").plus("avx avx2 bmi bmi2 f16c fma lzcnt movbe")
_AVX512 = _AVX2._replace(cpu="x86-64-v4").plus("avx512f avx512bw avx512cd avx512dq avx512vl")
_NEON = Family(ARM, "generic", frozenset({"neon"}))

# A processor belongs to the last family whose features it has.
FAMILIES = {
    "sse4": _SSE4,
    "avx2": _AVX2,
    "avx2-vnni": _AVX2.plus("avxvnni"),
    "avx512": _AVX512,
    "avx512-vnni": _AVX512.plus("avx512vnni"),
    "avx512-vbmi": _AVX512.plus("avx512vnni avx512vbmi"),
    "avx512-bf16": _AVX512.plus("avx512vnni avx512vbmi avx512bf16"),
    "neon": _NEON,
    "neon-dotprod": _NEON.plus("dotprod"),
    "neon-i8mm": _NEON.plus("dotprod i8mm"),
}


def architecture_of(triple: str) -> str:
    """From LLVM's target triple, in which Apple has its own name for Arm."""
    return triple.partition("-")[0].replace("arm64", ARM)


def family_of(features: Mapping[str, bool]) -> str | None:
    present = {name for name, has in features.items() if has}
    fitting = [name for name, family in FAMILIES.items() if family.features <= present]
    return fitting[-1] if fitting else None
