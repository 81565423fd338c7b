"""The hidden folder of an unfinished job: its lock, its identity, and publishing its results."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowrt.datasets.common import exists_error, locked
from flowrt.datasets.destinations import Destination
from flowrt.datasets.identity import another_job
from flowrt.datasets.job_state import read_state
from flowrt.datasets.staging import JOURNAL
from flowrt.datasets.tables.storage import File, locate
from flowrt_kernels.interrupts import import_whole

FORMAT_VERSION = 2
_SUFFIX = ".flowrt-partial"
_LOCK = "lock"

Upgrade = Callable[[dict[str, Any], int], dict[str, Any]]
"""Converts an identity that flowrt 0.1.0 stored, given when it did in nanoseconds."""


class Workspace:
    def __init__(self, destination: Destination, *, overwrite: bool) -> None:
        self._destination, self._overwrite = destination, overwrite
        self.folder = _folder_for(destination)
        self._state: dict[str, Any] = {}

    @contextmanager
    def claimed(self, identity: Mapping[str, object], upgrade: Upgrade) -> Iterator[None]:
        """Lock the folder for the job with this identity. A different job is never resumed."""
        if not self.folder.exists():
            self._refuse_overwrite(self._destination.targets)
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / _LOCK, self._destination.root.name):
            self._adopt(identity, upgrade)
            yield

    def _adopt(self, identity: Mapping[str, object], upgrade: Upgrade) -> None:
        state = self._read_state(upgrade)
        if not self._has_saved_rows():
            state = {}
        error = another_job(self._destination.root.name, state["job"], identity) if state else None
        if error and not self._overwrite:
            raise error
        self._state = {} if error else state
        if not self.is_assembled:
            self._refuse_overwrite(self._destination.targets)
        if not self._state:
            self._clear()
        if self._state.get("version") != FORMAT_VERSION:
            self._save(self._state | {"version": FORMAT_VERSION, "job": identity})

    def _has_saved_rows(self) -> bool:
        """Whether any batch was saved. If not, another job may take the folder."""
        journal = self.folder / JOURNAL
        return journal.exists() and journal.stat().st_size > 0

    def _read_state(self, upgrade: Upgrade) -> dict[str, Any]:
        path = self.folder / "state.json"

        def migrate(state: dict[str, Any]) -> dict[str, Any]:
            if state["version"] == 1:
                state["job"] = upgrade(state["job"], path.stat().st_mtime_ns)
            return state

        return read_state(locate(path), FORMAT_VERSION, set(), migrate, overwrite=self._overwrite)

    def _refuse_overwrite(self, targets: Iterable[File]) -> None:
        for target in targets:
            target.fs.invalidate_cache()
            if not self._overwrite and target.fs.exists(target.path):
                raise exists_error(target.name)

    def _clear(self) -> None:
        """Delete the state first, so that files left by a crash are never trusted."""
        (self.folder / "state.json").unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

    def _save(self, state: dict[str, Any]) -> None:
        unfinished = self.folder / "state.new"
        unfinished.write_text(json.dumps(state, indent=2), encoding="utf-8")
        _sync(unfinished)
        unfinished.replace(self.folder / "state.json")
        self._state = state

    @property
    def is_assembled(self) -> bool:
        """Whether the results are complete, and only have to be moved into place."""
        return "results" in self._state

    @property
    def counts(self) -> dict[str, int]:
        return dict(self._state.get("counts", {}))

    def keep(self, results: Sequence[Path], counts: Mapping[str, int]) -> None:
        for result in filter(Path.exists, results):
            for path in [result] if result.is_file() else filter(Path.is_file, result.rglob("*")):
                _sync(path)
        names = [result.name for result in results]
        self._save(self._state | {"results": names, "counts": counts})

    def publish(self) -> list[str]:
        """Put each result in its place. Old results are removed first, so the two never mix."""
        results = [self.folder / name for name in self._state["results"]]
        # A job that version 1 assembled has no files of labels.
        pairs = list(zip(results, self._destination.targets, strict=False))
        moves = [(result, target) for result, target in pairs if result.exists()]
        if not self._state.get("uploading"):
            # Something else may have written there since the job began.
            self._refuse_overwrite(target for _, target in moves)
        if self._destination.root.is_local:
            _rename([(result, Path(to.path).resolve()) for result, to in moves], len(results) > 1)
        else:
            self._save(self._state | {"uploading": True})
            _upload(moves)
        self.discard()
        return [target.name for _, target in pairs if target.fs.exists(target.path)]

    def discard(self) -> None:
        self._clear()
        shutil.rmtree(self.folder, ignore_errors=True)


def _folder_for(destination: Destination) -> Path:
    root = destination.root
    if not root.is_local:
        cache = Path(import_whole("platformdirs").user_cache_dir("flowrt", appauthor=False))
        return cache / "jobs" / hashlib.blake2b(root.name.encode(), digest_size=16).hexdigest()
    path = Path(root.path).resolve()
    beside = path.parent / f".{path.name}{_SUFFIX}"
    # A folder that exists may be a mount point, and files cannot be renamed across those.
    is_inside = destination.is_folder and path.is_dir() and not beside.exists()
    return path / _SUFFIX if is_inside else beside


def _rename(moves: Sequence[tuple[Path, Path]], are_several: bool) -> None:
    for result, target in moves:
        if target.is_dir() or (target.exists() and are_several):
            target.replace(result.with_name(f"{result.name}.old"))
    for result, target in moves:
        target.parent.mkdir(exist_ok=True)
        result.replace(target)


def _upload(moves: Sequence[tuple[Path, File]]) -> None:
    """A Zarr store's metadata goes last, so that it cannot be opened with chunks missing."""
    for result, target in moves:
        if (result.is_dir() or len(moves) > 1) and target.fs.exists(target.path):
            target.fs.rm(target.path, recursive=True)
    for result, target in moves:
        files = [result] if result.is_file() else filter(Path.is_file, result.rglob("*"))
        for file in sorted(files, key=lambda file: (file.name == "zarr.json", -len(file.parts))):
            below = file.relative_to(result).as_posix()
            target.fs.put_file(
                str(file), target.path if file == result else target.child(below).path
            )


def _sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
