"""`session.map_dataset`: a session as the function that a data-set job applies."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.api.batches import Batching
from flowrt.api.engine import Engine
from flowrt.api.identity import engine_identity
from flowrt.api.serialized_model import Handle
from flowrt.datasets import mapping
from flowrt.datasets.computation import USUAL_BATCH_SIZE, Computation, Finished, Function, Task
from flowrt.datasets.tables.labels import class_labels
from flowrt.device.backend import RunContext
from flowrt.errors import InvalidArgument
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.overlap import overlapped
from flowrt.schedule.runner import Runner
from flowrt.schedule.tasks import Run
from flowrt.schedule.threads import current_worker, default_thread_count
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import cached_property

if TYPE_CHECKING:
    from flowrt.api.session import InferenceSession

Bind = Callable[[Engine, Runner, Run], Function]
"""Makes a job's function in the process that runs a task. It pickles without the model."""


def map_dataset(
    session: InferenceSession,
    names: Sequence[str],
    source: Any,
    output: str | os.PathLike[str] | None,
    **options: Any,
) -> Any:
    executor = SessionExecutor(session, partial(_bind_model, names))
    computation = _computation(executor.engine, names, mapping.locations_of(source))
    return mapping.map_dataset(computation, executor, source, output, **options)


def _computation(engine: Engine, names: Sequence[str], locations: Mapping[str, Any]) -> Computation:
    model, named = engine.model, [name for name in locations if name]
    others = [name for name in model.inputs if name not in model.defaults and name not in named]
    if "" in locations and not others:
        shared = locations[""] if isinstance(locations[""], str) else "SOURCE"
        raise InvalidArgument(
            f"say which input {shared!r} is, as NAME={shared}; "
            f"the model's inputs are {', '.join(map(repr, model.inputs))}"
        )
    fed = dict.fromkeys([*named, *(others if "" in locations else ())], True)
    engine.feeds.check_names(fed)
    batching = Batching(engine, names)
    axes, fixed = batching.input_axes, batching.fixed or 1
    return Computation(
        inputs={name: model.inputs[name] for name in axes if name in fed},
        outputs=batching.names,
        identity=partial(engine_identity, engine),
        seconds=partial(estimated_seconds, engine),
        rows_are_separate=batching.rows_are_separate and not batching.fixed,
        batch_size=-(-USUAL_BATCH_SIZE // fixed) * fixed,
        whole_inputs={name: model.inputs[name] for name in fed if name not in axes},
        input_axes=axes,
        output_axes=dict(zip(batching.names, batching.output_axes, strict=True)),
        labels={n: found for n, found in class_labels(model).items() if n in batching.names},
    )


def estimated_seconds(engine: Engine, values: int) -> float | None:
    """The cost model knows neither a custom operator's time nor how often a loop runs."""
    if any(node.operator.custom or node.subgraphs for node in engine.usual.plan.graph):
        return None
    return engine.usual.nominal_costs.whole.at(values).total


def _bind_model(names: Sequence[str], engine: Engine, runner: Runner, run: Run) -> Function:
    return partial(_run_rows, Batching(engine, names), runner, run)


def _run_rows(
    batching: Batching, runner: Runner, run: Run, columns: Mapping[str, Array]
) -> dict[str, Any]:
    """Run the model on columns that have their rows first, whatever axes it has them on."""
    axes, feeds, length = batching.input_axes, dict(columns), 0
    for name in filter(columns.__contains__, axes):
        length = len(columns[name])
        feeds[name] = np.moveaxis(columns[name], 0, axes[name]) if axes[name] else columns[name]
    results = zip(batching.run(runner, feeds, length, run), batching.output_axes, strict=True)
    moved = [np.moveaxis(value, axis, 0) if axis else value for value, axis in results]
    return dict(zip(batching.names, moved, strict=True))


class SessionExecutor:
    """Runs a job's tasks through a session's runner."""

    def __init__(self, session: InferenceSession, bind: Bind) -> None:
        self._session, self._bind = session, bind
        self.engine, self._runner, self._run = session._engine, session._runner, session._plain_run

    def slots(self) -> int:
        return self._runner.slots(self._run) if self.has_workers() else self._runner.width()

    def has_workers(self) -> bool:
        return self._runner.runs_tasks_remotely(self.engine.usual)

    def obstacle(self) -> str | None:
        is_local = isinstance(self._runner, LocalRunner) or current_worker()
        return None if is_local or self.has_workers() else "the model runs in several stages"

    def map_here(self, task: Task, items: Iterable[Any]) -> Finished:
        def bound(run: Run) -> Callable[[Any], tuple[Any, Any]]:
            function = self._bind(self.engine, self._runner, run)

            def check() -> None:
                self._session._require_open()
                run.context.check_stopped()

            def call(item: Any) -> tuple[Any, Any]:
                check()
                return item, task(function, check, item)

            return call

        if self._runner.width() > 1:
            calls = (partial(lambda item, run: bound(run)(item), item) for item in items)
            yield from overlapped(calls, self._run, self._runner.width)
        else:
            yield from map(bound(self._run), items)

    def map_on_workers(self, task: Task, items: Iterable[Any]) -> Finished:
        function = partial(_on_worker, self._bind, task)
        return self._runner.map_tasks(self._session._require_open(), function, items, self._run)

    def portable_function(self) -> Function:
        return _PortableFunction(self._session._handle(), self._bind)


def _on_worker(bind: Bind, task: Task, engine: Engine, runner: Runner, run: Run, item: Any) -> Any:
    return task(bind(engine, runner, run), run.context.check_stopped, item)


class _PortableFunction:
    def __init__(self, handle: Handle, bind: Bind) -> None:
        self._handle, self._bind = handle, bind

    def __reduce__(self) -> tuple[Any, ...]:
        return _PortableFunction, (self._handle, self._bind)

    @cached_property
    def _function(self) -> Function:
        run = Run(RunContext(self._handle.threads or default_thread_count()))
        return self._bind(self._handle.engine, self._handle.runner, run)

    def __call__(self, columns: dict[str, Array]) -> Any:
        return self._function(columns)
