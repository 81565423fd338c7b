"""`flowrt doctor`: what flowrt makes of this machine, and whether its kernels are right here."""

import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from typing import Any

import typer

from flowrt.cli import flags
from flowrt.cli.output import print_json, say
from flowrt.display.names import counted
from flowrt.display.units import format_bytes
from flowrt.version import __version__
from flowrt_kernels.cores import core_limits, requested_threads
from flowrt_kernels.simd.compiler import cache, host
from flowrt_kernels.simd.compiler.families import FAMILIES

_EXTRAS = ("data", "text", "images", "serve", "torch")
_REQUIREMENT = re.compile(r"""([\w.-]+).*extra == ['"](\w+)['"]""")


def doctor(json: flags.Json = False) -> None:
    """Describe this machine, and check each family of vector kernels against NumPy."""
    from flowrt.cli import kernel_checks

    facts = _facts()
    if not json:
        say(*_described(facts), "", "Kernels against NumPy:")
    checks = []
    for family in kernel_checks.MODELS:
        checks.append(found := kernel_checks.check(family))
        if not json:
            verdict = f"FAILED: {found.problem}" if found.problem else f"within {found.error:.0e}"
            say(f"  {family:20}{'exact' if found.error == 0 else verdict}")
    if json:
        print_json(facts | {"checks": [asdict(found) for found in checks]})
    if any(found.problem for found in checks):
        if not json:
            say("", 'Do not trust the vector kernels here. options.kernels = "numpy" avoids them.')
        raise typer.Exit(1)


def _facts() -> dict[str, Any]:
    limits = core_limits()
    if asked := requested_threads():
        limits["OMP_NUM_THREADS"] = asked
    source = min(limits, key=limits.__getitem__)
    used = {name for family in FAMILIES.values() for name in family.features}
    return {
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": host.CPU,
        "family": host.FAMILY,
        "lanes": host.LANES,
        "features": sorted(filter(host.has, used)),
        "threads": limits[source],
        "threads_source": source,
        "cache": _cache(),
        "missing_for_extras": _missing_for_extras(),
    }


def _cache() -> dict[str, Any] | None:
    try:
        folder = cache.made_directory()
        sizes = [entry.stat().st_size for entry in folder.iterdir() if entry.is_file()]
    except (OSError, RuntimeError):
        return None
    writable = os.access(folder, os.W_OK)
    return {"folder": str(folder), "kernels": len(sizes), "bytes": sum(sizes), "writable": writable}


def _missing_for_extras() -> dict[str, list[str]]:
    declared = [_REQUIREMENT.match(line) for line in _requirements()]
    needs = [found.groups() for found in declared if found]
    return {
        extra: [name for name, of in needs if of == extra and not _is_installed(name)]
        for extra in _EXTRAS
        if any(of == extra for _, of in needs)
    }


def _requirements() -> list[str]:
    """Empty when flowrt is run from a folder, without being installed."""
    return (metadata.requires("flowrt") or []) if _is_installed("flowrt") else []


def _is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))


def _described(facts: dict[str, Any]) -> list[str]:
    stored = "none, so every process compiles again: set FLOWRT_CACHE"
    if found := facts["cache"]:
        size = f"{counted(found['kernels'], 'kernel')}, {format_bytes(found['bytes'])}"
        stored = f"{found['folder']} ({size}{'' if found['writable'] else ', read-only'})"
    rows = {
        "flowrt": f"{facts['version']} on Python {facts['python']}, {facts['system']}",
        "Processor": f"{facts['processor']}, of the family {facts['family'] or 'unknown'}",
        "Kernels": f"{facts['lanes']} lanes of float32, with {' '.join(facts['features'])}",
        "Threads": f"{facts['threads']}, from {facts['threads_source']}",
        "Cache": stored,
    }
    for extra, missing in facts["missing_for_extras"].items():
        remedy = f'lacks {", ".join(missing)}: pip install ".[{extra}]"'
        rows[f"Extra {extra}"] = remedy if missing else "installed"
    return [f"{name:14}{text}" for name, text in rows.items()]
