"""How many cores this process is meant to use: affinity, cgroup quotas and OMP_NUM_THREADS."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_STARTING_ENVIRONMENT = Path("/proc/self/environ")

# A LocalCluster sets each of these variables that is missing, in this order, for its workers.
# They stay set in the process that made the cluster.
_SET_BY_DASK = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def available_cores() -> int:
    return min(core_limits().values())


def core_limits() -> dict[str, int]:
    """How many cores each thing that limits this process would leave it."""
    limits = {"the machine's cores": os.cpu_count() or 1}
    if hasattr(os, "sched_getaffinity"):
        limits["the affinity mask"] = len(os.sched_getaffinity(0))
    if quotas := list(_quotas()):
        limits["the container's CPU quota"] = min(quotas)
    # Every kernel call would wait for Apple's slower efficiency cores.
    if sys.platform == "darwin" and (fast := sysctl("hw.perflevel0.logicalcpu")):
        limits["the performance cores"] = fast
    return limits


def sysctl(name: str) -> int:
    """An integer that macOS knows by this name, or 0 if it knows none."""
    count, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(count), ctypes.byref(size), None, None
    )
    return 0 if failed else count.value


def requested_threads() -> int | None:
    """OMP_NUM_THREADS, whose first number is for the outermost level."""
    text = _OMP_AT_IMPORT if _left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
    first = text.partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) else None


def _left_by_dask() -> bool:
    """Whether OMP_NUM_THREADS is a 1 that came from Dask, and not from the shell or the program."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "distributed" not in sys.modules:
        return False
    # `os.environ` keeps the order in which its variables were first set.
    found = [name for name in os.environ if name in _SET_BY_DASK]
    return (
        len(found) == len(_SET_BY_DASK)
        and found.index("MALLOC_TRIM_THRESHOLD_") < found.index("OMP_NUM_THREADS")
        and "OMP_NUM_THREADS=1" not in _read(_STARTING_ENVIRONMENT).split("\0")
    )


def _quotas() -> Iterator[int]:
    """A quota may be set on any ancestor of the process's group, in either version of cgroups."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            if controllers:
                folder = _CGROUP_ROOT / "cpu" / level
                limit = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                limit = _read(_CGROUP_ROOT / level / "cpu.max").split()
            if limit and all(map(str.isdecimal, limit)):
                yield max(1, math.ceil(int(limit[0]) / int(limit[1])))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


_OMP_AT_IMPORT = "" if _left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
