"""The folder of a job's parts: who may write there, and which parts are finished.

An object store has no lock and no atomic rename, so a run keeps older ones out by order alone:

    a task:     writes a temporary file -> checks the owner -> moves the file to its name
    a new run:  becomes the owner -> deletes all temporary files -> deletes other jobs' parts

A task that passed its check had written its file before the owner changed. So either that file is
deleted and the move fails, or the move came first and the part is deleted.
"""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from flowrt.datasets.common import exists_error, locked, require
from flowrt.datasets.identity import another_job
from flowrt.datasets.job_state import read_state
from flowrt.datasets.tables.arrays import ZARR_MARKERS
from flowrt.datasets.tables.storage import File
from flowrt.errors import Fail, InvalidArgument

FORMAT_VERSION = 1
FORMATS = ("parquet", "csv", "jsonl", "zarr")
SUCCESS = "_SUCCESS"

_WORK = "_flowrt"
_STATE, _OWNER, _LOCK = (f"{_WORK}/{name}" for name in ("job", "owner", "lock"))
_PART = re.compile(r"part-\d+-[0-9a-f]{8}\.(parquet|csv|jsonl)")
_RECORD = re.compile(rf"{_WORK}/([0-9a-f]{{8}})-(\d+)-(\w+)((?:,\w+=\d+)*)\.done")


def parts_format(root: File, asked: bool | str) -> str:
    suffix = "".join(root.suffixes[-1:])[1:]
    kind = asked if isinstance(asked, str) else suffix if suffix in FORMATS else "parquet"
    if kind not in FORMATS:
        raise InvalidArgument(
            f"the parts' format must be one of {', '.join(FORMATS)}, got {kind!r}"
        )
    if suffix in (*FORMATS, "npy") and suffix != kind:
        raise InvalidArgument(f"a folder of {kind} parts cannot have the name {root.name!r}")
    require("zarr" if kind == "zarr" else "pyarrow", "A folder of parts")
    return kind


def has_parts(root: File) -> bool:
    """Whether a job with parts has begun or finished in this folder."""
    return any(root.fs.isfile(root.child(name).path) for name in (_STATE, SUCCESS))


class Record(NamedTuple):
    """Of a finished part."""

    counts: Mapping[str, int]
    schema: str
    """A digest of its columns' names and types."""


@dataclass(frozen=True)
class Claim:
    """One run's right to write in the folder, which its tasks carry."""

    root: File
    job: str
    run: str

    @property
    def name(self) -> str:
        return self.root.name

    def holds(self) -> bool:
        try:
            return bool(self.root.fs.cat_file(self.root.child(_OWNER).path) == self.run.encode())
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self.holds():
            raise Fail(f"another job has taken over {self.name!r}, so this one stops")

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A file that appears under this name whole, and only while the claim holds."""
        root = self.root
        temporary, target = root.child(f"{_WORK}/{uuid.uuid4().hex}.tmp"), root.child(name)
        try:
            with _created(temporary) as stream:
                yield stream
            self.check()
            move = os.replace if root.is_local else root.fs.mv
            move(temporary.path, target.path)
        except BaseException as error:
            with suppress(OSError):
                root.fs.rm_file(temporary.path)
            if isinstance(error, FileNotFoundError):
                self.check()
            raise

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as stream:
            stream.write(content)

    def record(self, number: int, record: Record) -> None:
        """The name says all, so that one listing tells a later run what is finished."""
        counts = "".join(f",{name}={count}" for name, count in record.counts.items())
        name = f"{_WORK}/{self.job}-{number}-{record.schema}{counts}.done"
        self.root.fs.pipe_file(self.root.child(name).path, b"")


@contextmanager
def _created(file: File) -> Iterator[IO[bytes]]:
    with Path(file.path).open("wb") if file.is_local else file.fs.open(file.path, "wb") as stream:
        yield stream
        if file.is_local:
            stream.flush()
            os.fsync(stream.fileno())


class PartsFolder:
    claim: Claim
    plan: dict[str, Any]
    """How the rows are divided. The first run of a job decides."""

    def __init__(self, root: File, kind: str, *, overwrite: bool) -> None:
        self.root, self._kind, self._overwrite = root, kind, overwrite
        if root.is_local and not Path(root.path).parent.is_dir():
            raise self._refusal(f"the folder {str(Path(root.name).parent)!r} does not exist")
        root.fs.invalidate_cache()
        if root.fs.isfile(root.path):
            raise self._refusal("it is a file, and parts need a folder")
        self._results(self.files())

    def _refusal(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"cannot write to {self.root.name!r}: {problem}")

    def files(self) -> set[str]:
        root = self.root
        root.fs.invalidate_cache()
        # fsspec does not follow a link to a folder, and gives paths without `..`.
        start = os.path.realpath(root.path) if root.is_local else root.path.rstrip("/")
        found = (path[len(start) + 1 :] for path in root.fs.find(start))
        return {name for name in found if name and not name.endswith("/")}

    def _results(self, files: set[str]) -> list[str]:
        """The files that some job wrote, its marker first. Any others would be read with them."""
        state, outside = self._read_state(), {f for f in files if not f.startswith(f"{_WORK}/")}
        markers = outside & {SUCCESS, *ZARR_MARKERS}
        if state.get("zarr") or (self._kind == "zarr" and markers - {SUCCESS}):
            results = outside
        else:
            results = {name for name in outside if _PART.fullmatch(name)} | markers & {SUCCESS}
        if others := [name for name in outside - results if not name.startswith((".", "_"))]:
            raise self._refusal(f"it has other files than parts, such as {min(others)!r}")
        if results and not state and not self._overwrite:
            raise exists_error(self.root.name)
        return sorted(results, key=lambda name: name not in markers)

    def _read_state(self) -> dict[str, Any]:
        file = self.root.child(_STATE)
        return read_state(file, FORMAT_VERSION, {"id", "plan"}, overwrite=self._overwrite)

    @contextmanager
    def claimed(self, identity: Mapping[str, Any], plan: dict[str, Any]) -> Iterator[None]:
        """Take the folder for the job with this identity. A different job is never resumed."""
        self.make_folder(_WORK)
        with ExitStack() as stack:
            if self.root.is_local:
                stack.enter_context(locked(Path(self.root.child(_LOCK).path), self.root.name))
            self._adopt(identity, plan)
            yield

    def _adopt(self, identity: Mapping[str, Any], plan: dict[str, Any]) -> None:
        state, files = self._read_state(), self.files()
        self._results(files)
        error = another_job(self.root.name, state["job"], identity) if state else None
        # Where no lock tells that the other job has ended, it may be about to finish a part.
        in_use = not self.root.is_local or any(map(_RECORD.fullmatch, files))
        if error and in_use and not self._overwrite:
            raise error
        resumes = bool(state) and not error
        job = state["id"] if resumes else uuid.uuid4().hex[:8]
        self.claim = Claim(self.root, job, uuid.uuid4().hex)
        self.plan = state["plan"] if resumes else plan
        self.root.fs.pipe_file(self.root.child(_OWNER).path, self.claim.run.encode())
        self._remove(name for name in self.files() if re.fullmatch(rf"{_WORK}/.*\.tmp", name))
        if not resumes:
            self._clear()
            stored = {"job": identity, "id": job, "plan": plan, "zarr": self._kind == "zarr"}
            self.claim.write(_STATE, json.dumps({"version": FORMAT_VERSION, **stored}).encode())

    def _clear(self) -> None:
        """The marker and the records go first, so that a crash leaves nothing false."""
        files = self.files()
        results = self._results(files)
        is_zarr = bool({*results} & {*ZARR_MARKERS})
        if is_zarr:  # Without its marker, only the state tells that these files are results.
            state = {"version": FORMAT_VERSION, "job": {}, "id": "", "plan": {}, "zarr": True}
            self.claim.write(_STATE, json.dumps(state).encode())
        self._remove([*results[:1], *filter(_RECORD.fullmatch, files)])
        self._remove(results[1:])
        for name in {name.partition("/")[0] for name in results if "/" in name}:
            with suppress(FileNotFoundError):
                self.root.fs.rm(self.root.child(name).path, recursive=True)

    def make_folder(self, name: str) -> None:
        # Object stores have no folders, and their drivers would create the bucket.
        if not self.root.fs.async_impl:
            self.root.fs.makedirs(self.root.child(name).path, exist_ok=True)

    def _remove(self, names: Iterable[str]) -> None:
        paths = [self.root.child(name).path for name in names]
        if paths and self.root.fs.async_impl:
            self.root.fs.rm(paths)
            return
        for path in paths:
            with suppress(FileNotFoundError):
                self.root.fs.rm_file(path)

    def records(self, files: Iterable[str]) -> dict[int, Record]:
        found = filter(None, map(_RECORD.fullmatch, files))
        return {
            int(number): Record({k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", counts)}, schema)
            for job, number, schema, counts in (each.groups() for each in found)
            if job == self.claim.job
        }

    def finish(self, marker: str, content: bytes) -> None:
        # A store may complete a copy that it began before the source was deleted.
        parts = filter(_PART.fullmatch, self.files())
        self.claim.check()
        self._remove(name for name in parts if f"-{self.claim.job}." not in name)
        self.claim.write(marker, content)
        self._leave()

    def discard(self) -> None:
        self.claim.check()
        self._clear()
        self._leave()

    def _leave(self) -> None:
        self._remove([_OWNER, _STATE])
        with suppress(OSError):  # A late copy of a task may be writing there.
            self.root.fs.rm(self.root.child(_WORK).path, recursive=True)
