"""All that a job knows of a model: a function from columns to columns, and where it can run."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from flowrt.datasets.tables.tensors import PythonValues
from flowrt.datasets.tables.transform import Function, Outputs
from flowrt_kernels.specs import Spec

__all__ = ["Computation", "Executor", "Function", "LocalExecutor", "Outputs", "PythonValues"]

USUAL_BATCH_SIZE = 32

Check = Callable[[], None]
"""Raises once the task is cancelled."""
Task = Callable[[Function, Check, Any], Any]
"""What a job does with one item."""
Finished = Generator[tuple[Any, Any], None, None]
"""Items with their tasks' results. Closing it cancels the tasks that are left."""


@dataclass(frozen=True)
class Computation:
    inputs: Mapping[str, Spec]
    """The inputs that have rows."""
    outputs: Sequence[str]
    identity: Callable[[], Mapping[str, Any]]
    """All that decides the results, as JSON. An error names the keys that differ."""
    seconds: Callable[[int], float | None] = lambda _: None
    """An estimate of one thread's time for this many input values, if there is one."""
    rows_are_separate: bool = False
    """Whether a row's result is the same in any batch."""
    batch_size: int = USUAL_BATCH_SIZE
    prepares_rows: bool = False
    """Whether the function does more than run a model, so that workers should call it whole."""
    whole_inputs: Mapping[str, Spec] = field(default_factory=dict)
    """The inputs without rows, which go whole with every batch."""
    input_axes: Mapping[str, int] = field(default_factory=dict)
    """Where stored arrays have their rows, if not first. The function always has them first."""
    output_axes: Mapping[str, int] = field(default_factory=dict)
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)


class Executor(Protocol):
    def slots(self) -> int:
        """How many tasks can run at once."""

    def has_workers(self) -> bool:
        """Whether tasks can run in other processes."""

    def obstacle(self) -> str | None:
        """Why they cannot, although the function uses a cluster."""

    def map_here(self, task: Task, items: Iterable[Any]) -> Finished:
        """In this process, in order. The function itself may still use a cluster."""

    def map_on_workers(self, task: Task, items: Iterable[Any]) -> Finished:
        """In any order. A task may run more than once, even at the same time."""

    def portable_function(self) -> Function:
        """The function in a form that the tasks of a Dask DataFrame can carry."""


@dataclass(frozen=True)
class LocalExecutor:
    """Calls a plain function in this process."""

    function: Function

    def slots(self) -> int:
        return 1

    def has_workers(self) -> bool:
        return False

    def obstacle(self) -> None:
        return None

    def map_here(self, task: Task, items: Iterable[Any]) -> Finished:
        return ((item, task(self.function, lambda: None, item)) for item in items)

    map_on_workers = map_here

    def portable_function(self) -> Function:
        return self.function
