"""`session.map_dataset`: a session as the function that a data-set job applies."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from flowrt.api.batches import Batching
from flowrt.api.engine import Engine
from flowrt.api.identity import engine_identity
from flowrt.api.serialized_model import Handle, SerializedModel
from flowrt.datasets.common import Progress, require
from flowrt.datasets.computation import Computation, Finished, Task
from flowrt.datasets.job import Job, JobOptions
from flowrt.datasets.sizing import RowSize, batch_size, usual_batch_size
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.datasets.tables.frames import is_dask_frame, is_frame, map_frame, to_pandas
from flowrt.datasets.tables.labels import class_labels
from flowrt.device.backend import RunContext
from flowrt.errors import InvalidArgument
from flowrt.schedule.overlap import overlapped
from flowrt.schedule.runner import Runner
from flowrt.schedule.tasks import Run
from flowrt.schedule.threads import current_worker, default_thread_count
from flowrt_kernels.dtypes import Array


def map_dataset(
    executor: SessionExecutor,
    handle: Handle,
    source: Any,
    output: str | os.PathLike[str] | None,
    options: JobOptions,
    on_progress: Progress | None,
) -> Any:
    locations = dict(source) if isinstance(source, Mapping) else {"": source}
    computation = _computation(executor.engine, executor.batching, locations)
    if output is None and options.parts:
        raise InvalidArgument("parts need an output folder")
    if output is None and is_frame(source) and not computation.whole_inputs:
        return _map_frame(source, _HandleFunction(handle, executor.names), computation, options)
    if any(map(is_dask_frame, locations.values())):
        raise InvalidArgument(
            "a Dask DataFrame must be the only source, and takes no output; "
            "write the DataFrame that comes back, as with its to_parquet"
        )
    job = Job(computation, executor, locations, options)
    if output is not None:
        return job.write(output, on_progress or (lambda *_: None))
    tables = [result.table() for result in job.results()]
    return to_pandas(require("flowrt.datasets.tables.arrow", "A table").concatenated(tables))


def _map_frame(
    frame: Any, function: _HandleFunction, computation: Computation, options: JobOptions
) -> Any:
    size = options.batch_size
    if not size and not is_dask_frame(frame):
        dataset = open_dataset({"": frame}, computation.inputs, keep=[*map(str, options.keep)])
        size = batch_size(computation, dataset.rows, RowSize.of(dataset))
    elif not size:
        specs = computation.inputs.values()
        sizes = [int(np.prod(s.shape[1:])) for s in specs if _has_fixed_rows(s.shape)]
        row = RowSize(sum(sizes), 8 * sum(sizes))
        known = len(sizes) == len(specs)
        size = batch_size(computation, 2**62, row) if known else usual_batch_size(computation)
    return map_frame(
        frame,
        function,
        computation.inputs,
        outputs=computation.outputs,
        keep=options.keep,
        on_error=options.on_error,
        labels=computation.labels,
        batch_size=size,
    )


def _has_fixed_rows(shape: Sequence[Any] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape[1:])


def _computation(engine: Engine, batching: Batching, locations: Mapping[str, Any]) -> Computation:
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
    axes = batching.input_axes
    return Computation(
        {name: model.inputs[name] for name in axes if name in fed},
        batching.names,
        partial(engine_identity, engine),
        partial(estimated_seconds, engine),
        batching.rows_are_separate and not batching.fixed,
        batching.fixed or 1,
        {name: model.inputs[name] for name in fed if name not in axes},
        axes,
        dict(zip(batching.names, batching.output_axes, strict=True)),
        {name: found for name, found in class_labels(model).items() if name in batching.names},
    )


def estimated_seconds(engine: Engine, values: int) -> float | None:
    """The cost model knows neither a custom operator's time nor how often a loop runs."""
    if any(node.operator.custom or node.subgraphs for node in engine.usual.plan.graph):
        return None
    return engine.usual.nominal_costs.whole.at(values).total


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

    def __init__(
        self, model: Callable[[], SerializedModel], runner: Runner, run: Run, names: Sequence[str]
    ) -> None:
        """`model` raises once the session is closed."""
        self._model, self._runner, self._run = model, runner, run
        self.engine, self.names = model().open(), names
        self.batching = Batching(self.engine, names)

    def slots(self) -> int:
        if not self.has_workers():
            return self._runner.width()
        answers = self._runner.ask_workers(_worker_threads, self._run).values()
        return max(1, sum(answer for answer in answers if isinstance(answer, int)))

    def has_workers(self) -> bool:
        return self._runner.runs_tasks_remotely(self.engine.usual)

    def map_here(self, task: Task, items: Iterable[Any]) -> Finished:
        def call(item: Any, run: Run) -> tuple[Any, Any]:
            def check() -> None:
                self._model()
                run.context.check_stopped()

            check()
            return item, task(partial(_run_rows, self.batching, self._runner, run), check, item)

        if self._runner.width() > 1:
            calls = (partial(call, item) for item in items)
            yield from overlapped(calls, self._run, self._runner.width)
        else:
            yield from (call(item, self._run) for item in items)

    def map_on_workers(self, task: Task, items: Iterable[Any]) -> Finished:
        function = partial(_on_worker, self.names, task)
        return self._runner.map_tasks(self._model(), function, items, self._run)


def _worker_threads() -> int:
    worker: Any = current_worker()
    return int(worker.state.nthreads) if worker else 1


def _on_worker(
    names: Sequence[str], task: Task, engine: Engine, runner: Runner, run: Run, item: Any
) -> Any:
    function = partial(_run_rows, Batching(engine, names), runner, run)
    return task(function, run.context.check_stopped, item)


class _HandleFunction:
    """The function in a form that the tasks of a Dask DataFrame can carry."""

    def __init__(self, handle: Handle, names: Sequence[str]) -> None:
        self._handle, self._names = handle, names

    def __reduce__(self) -> tuple[Any, ...]:
        return _HandleFunction, (self._handle, self._names)

    @cached_property
    def _batching(self) -> Batching:
        return Batching(self._handle.engine, self._names)

    def __call__(self, columns: Mapping[str, Array]) -> dict[str, Any]:
        run = Run(RunContext(self._handle.threads or default_thread_count()))
        return _run_rows(self._batching, self._handle.runner, run, columns)
