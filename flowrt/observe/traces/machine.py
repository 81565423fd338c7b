"""What this machine can do: its processor, and its measured arithmetic and bandwidth."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from flowrt_kernels.cores import available_cores
from flowrt_kernels.simd.compiler import host, integers
from flowrt_kernels.simd.compiler.kernel import NativeCodeError


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    threads: int
    """How many the rates were measured with."""
    flops_per_second: Mapping[str, float]
    """By number type. There is none for bfloat16 unless the processor multiplies it."""
    memory_bytes_per_second: float
    cache_bytes_per_second: float


@cache
def measure_machine(threads: int) -> Machine | None:
    """It takes some tenths of a second. None if native code cannot run."""
    from flowrt_kernels.simd.kernels import peaks

    dtypes = ["float32", *["bfloat16"] * integers.HAS_BFLOAT16_PRODUCTS, "int8"]
    try:
        flops = {dtype: peaks.flops_per_second(dtype, threads) for dtype in dtypes}
        rates = peaks.memory_bytes_per_second(threads), peaks.cache_bytes_per_second(threads)
    except (NativeCodeError, MemoryError):
        return None
    return Machine(_processor(), available_cores(), threads, flops, *rates)


def _processor() -> str:
    """Only Linux on x86 has the name on the box. LLVM knows the design everywhere."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({host.CPU})"
