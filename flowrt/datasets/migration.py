"""Resume an unfinished job that flowrt 0.1.0 began.

That version hashed every file in an input folder, read or not, and did not follow links to folders.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flowrt.datasets.identity import LocalFiles, files_digest


def upgraded(
    stored: dict[str, Any],
    began_ns: int,
    *,
    current: Mapping[str, Any],
    inputs: Mapping[str, LocalFiles],
) -> dict[str, Any]:
    """The `stored` identity, with current digests for the inputs that have not changed since."""
    parts = dict(stored["input"])
    for name in parts.keys() & inputs.keys():
        digest, selection = parts[name]
        same = _is_unchanged(inputs[name].path, inputs[name].files(), digest, began_ns)
        parts[name] = [current["input"][name][0] if same else None, selection]
    return stored | {"model": [stored["model"], current["model"][1]], "input": parts}


def _is_unchanged(root: Path, files: Iterable[Path], digest: str, began_ns: int) -> bool:
    """Files that the old digest does not cover count as unchanged if their ctime is older."""
    covered = {root, *root.rglob("*")}
    left_out = [file for file in files if file not in covered]
    steps = {step for file in left_out for step in (file, *file.parents)} - set(root.parents)
    times = [step.stat().st_ctime_ns for step in steps if step.exists()]
    times += [link.lstat().st_ctime_ns for step in steps for link in _links(step)]
    return all(time <= began_ns for time in times) and files_digest(root, covered) == digest


def _links(path: Path) -> Iterator[Path]:
    """The path if it is a link, and the other links that it leads through."""
    if path.is_symlink() and path.exists():
        yield path
        target = path.readlink()
        for step in (target, *target.parents[:-1]):
            yield from _links(path.parent / step)
