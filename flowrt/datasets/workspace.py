"""The hidden folder of an unfinished job: its lock, its identity, and publishing its results."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flowrt.datasets.destinations import Destination
from flowrt.datasets.staging import JOURNAL
from flowrt.errors import Fail, InvalidArgument

FORMAT_VERSION = 1
_SUFFIX = ".flowrt-partial"
_LOCK = "lock"
_EXACT = "digests_cover_what_is_read"

Upgrade = Callable[[dict[str, Any], int], dict[str, Any]]
"""Converts an identity that flowrt 0.1.0 stored, given when it did in nanoseconds."""


class Workspace:
    def __init__(self, destination: Destination, *, overwrite: bool) -> None:
        path = destination.path.resolve()
        self._destination, self._overwrite = destination, overwrite
        self.folder = path.parent / f".{path.name}{_SUFFIX}"
        # A folder that exists may be a mount point, and files cannot be renamed across those.
        if destination.is_folder and path.is_dir() and not self.folder.exists():
            self.folder = path / _SUFFIX
        self._state: dict[str, Any] = {}

    @contextmanager
    def claimed(self, identity: Mapping[str, object], upgrade: Upgrade) -> Iterator[None]:
        """Lock the folder for the job with this identity. A different job is never resumed."""
        if not self.folder.exists():
            self._refuse_overwrite(self._destination.targets)
        self.folder.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise Fail(f"another job is writing {str(self._destination.path)!r}") from None
        with lock:
            self._adopt(identity, upgrade)
            yield

    def _adopt(self, identity: Mapping[str, object], upgrade: Upgrade) -> None:
        state = self._read_state(upgrade)
        if not self._has_saved_rows():
            state = {}
        stored = state["job"] if state else identity
        differing = [key for key in {**identity, **stored} if stored.get(key) != identity.get(key)]
        if differing and not self._overwrite:
            raise InvalidArgument(
                f"an unfinished job for {str(self._destination.path)!r} had another "
                f"{' and another '.join(differing)}. Repeat its command to resume it, or pass "
                "--overwrite to discard it"
            )
        self._state = {} if differing else state
        if not self.is_assembled:
            self._refuse_overwrite(self._destination.targets)
        if not self._state:
            self._clear()
        if _EXACT not in self._state:
            self._save(self._state | {"version": FORMAT_VERSION, "job": identity, _EXACT: True})

    def _has_saved_rows(self) -> bool:
        """Whether any batch was saved. If not, another job may take the folder."""
        journal = self.folder / JOURNAL
        return journal.exists() and journal.stat().st_size > 0

    def _read_state(self, upgrade: Upgrade) -> dict[str, Any]:
        path = self.folder / "state.json"
        try:
            state: dict[str, Any] = json.loads(path.read_bytes())
            if state["version"] <= FORMAT_VERSION and isinstance(state["job"], dict):
                if _EXACT not in state:
                    state["job"] = upgrade(state["job"], path.stat().st_mtime_ns)
                return state
            problem = "was written by a newer flowrt"
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            problem = "is damaged"
        if self._overwrite:
            return {}
        raise Fail(f"{str(path)!r} {problem}; pass --overwrite to discard the unfinished job")

    def _refuse_overwrite(self, targets: Iterable[Path]) -> None:
        for target in targets:
            if target.exists() and not self._overwrite:
                raise InvalidArgument(f"{str(target)!r} exists; pass --overwrite to replace it")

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

    def keep(self, results: Sequence[Path]) -> None:
        for result in results:
            for path in [result] if result.is_file() else filter(Path.is_file, result.rglob("*")):
                _sync(path)
        self._save(self._state | {"results": [result.name for result in results]})

    def publish(self) -> None:
        """Rename each result into place. Old results are removed first, so the two never mix."""
        results = [self.folder / name for name in self._state["results"]]
        pairs = zip(results, self._destination.targets, strict=True)
        moves = [(result, target.resolve()) for result, target in pairs if result.exists()]
        # Something else may have written there since the job began.
        self._refuse_overwrite(target for _, target in moves)
        for result, target in moves:
            if target.is_dir() or (target.exists() and len(results) > 1):
                target.replace(result.with_suffix(".old"))
        for result, target in moves:
            target.parent.mkdir(exist_ok=True)
            result.replace(target)
        self.discard()

    def discard(self) -> None:
        self._clear()
        shutil.rmtree(self.folder, ignore_errors=True)


def _sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
