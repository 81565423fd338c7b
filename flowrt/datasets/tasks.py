"""Run a job's tasks on the workers, for as long as these prove that they see the client's files."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from flowrt.datasets.computation import Check, Executor, Finished, Task
from flowrt.datasets.tables.storage import File
from flowrt.datasets.tables.transform import Function
from flowrt_kernels.dtypes import Array

_log = logging.getLogger("flowrt")

_MOST_FILE_TASKS = 256


class Proof(Protocol):
    """A fact about the client's storage, which another file of the same name would not share."""

    @property
    def name(self) -> str: ...

    def holds(self) -> bool: ...


@dataclass(frozen=True)
class SameFile:
    file: File
    stamp: object
    """Of a local file. Any other has its size and version."""

    @staticmethod
    def of(file: File) -> SameFile:
        return SameFile(file, local_stamp(file.path) if file.is_local else None)

    @property
    def name(self) -> str:
        return self.file.name

    def holds(self) -> bool:
        if self.file.is_local:
            return local_stamp(self.file.path) == self.stamp
        self.file.fs.invalidate_cache()
        seen = self.file.described()
        return self.file.size in (seen.size, None) and self.file.version in (seen.version, None)


def local_stamp(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Every machine that mounts a file sees its inode and ctime, and no copy keeps them."""
    found = os.stat(path)  # noqa: PTH116
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class _Unseen(NamedTuple):
    name: str


class Tasks:
    def __init__(self, executor: Executor, *, use_workers: bool) -> None:
        self._executor = executor
        self._use_workers = use_workers and executor.has_workers()
        if use_workers and (obstacle := executor.obstacle()):
            _log.warning("%s, so rows go through the client", obstacle)
        self.constants: Mapping[str, Array] = {}
        """Fed to the function with every batch."""

    def map_here(self, task: Task, items: Iterable[Any]) -> Finished:
        return self._executor.map_here(partial(_with_constants, self.constants, task), items)

    def map_in_order(self, task: Task, items: Iterable[Any]) -> Finished:
        """On the workers, for items that hold all that they need."""
        numbered = partial(_numbered, partial(_with_constants, self.constants, task))
        early: dict[int, tuple[Any, Any]] = {}
        due = 0
        with closing(self._executor.map_on_workers(numbered, enumerate(items))) as finished:
            for (number, item), result in finished:
                early[number] = item, result
                while due in early:
                    yield early.pop(due)
                    due += 1

    def map(
        self,
        task: Task,
        items: Sequence[Any],
        proofs: Callable[[Any], Sequence[Proof]],
        prepare: Callable[[Any], Any] = lambda item: item,
    ) -> Finished:
        """Each item's index with the result for `prepare(item)`, in any order.

        `proofs` are those that a worker needs for a prepared item.
        """
        left = dict.fromkeys(range(len(items)))
        if self._use_workers:
            proving = partial(_proving, partial(_with_constants, self.constants, task))
            prepared = enumerate(map(prepare, items))
            calls = ((index, item, proofs(item)) for index, item in prepared)
            with closing(self._executor.map_on_workers(proving, calls)) as finished:
                for (index, _, needed), result in finished:
                    if isinstance(result, _Unseen):
                        self._leave_workers(result.name, needed)
                        break
                    del left[index]
                    yield index, result
        with closing(self.map_here(task, (prepare(items[index]) for index in left))) as finished:
            for index, (_, result) in zip(left, finished, strict=True):
                yield index, result

    def map_files(self, function: Callable[[File], Any], files: Sequence[File]) -> Iterator[Any]:
        """Like `map`, with several files in a task if there are many."""
        if not self._use_workers:
            return map(function, files)
        size = max(1, -(-len(files) // _MOST_FILE_TASKS))
        groups = [files[start : start + size] for start in range(0, len(files), size)]
        results = dict(self.map(partial(_each, function), groups, same_files))
        return itertools.chain.from_iterable(results[index] for index in range(len(groups)))

    def _leave_workers(self, name: str, proofs: Sequence[Proof]) -> None:
        self._use_workers = False
        if _first_unseen(proofs) is None:
            _log.warning(
                "a worker does not see the same %r as this process, so rows go through the client. "
                "Put the data on storage that all workers share.",
                name,
            )
        else:
            _log.warning("%r was changed during the job, so rows go through the client", name)


def same_files(files: Iterable[File]) -> list[Proof]:
    return [SameFile.of(file) for file in files]


def _first_unseen(proofs: Sequence[Proof]) -> _Unseen | None:
    for proof in proofs:
        try:
            if not proof.holds():
                return _Unseen(proof.name)
        except Exception:  # Each storage driver has its own classes.
            return _Unseen(proof.name)
    return None


def _numbered(task: Task, function: Function, check: Check, call: tuple[int, Any]) -> Any:
    return task(function, check, call[1])


def _proving(task: Task, function: Function, check: Check, call: Any) -> Any:
    _, item, proofs = call
    return _first_unseen(proofs) or task(function, check, item)


def _with_constants(
    constants: Mapping[str, Array], task: Task, function: Function, check: Check, item: Any
) -> Any:
    return task(lambda feeds: function({**constants, **feeds}), check, item)


def _each(
    function: Callable[[File], Any], _: Function, check: Check, files: Sequence[File]
) -> list[Any]:
    results = []
    for file in files:
        check()
        results.append(function(file))
    return results
