"""One pass of a function over a data set: open it, size the work, and write the results."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from flowrt.datasets import migration, sizing
from flowrt.datasets.common import Progress, Summary, input_changed
from flowrt.datasets.computation import Computation, Executor
from flowrt.datasets.destinations import Destination
from flowrt.datasets.identity import InputDigests, LocalFiles
from flowrt.datasets.inputs import Inputs, is_location
from flowrt.datasets.parts.folder import PartsFolder, parts_format
from flowrt.datasets.parts.job import write_parts
from flowrt.datasets.parts.writers import TableParts, ZarrParts
from flowrt.datasets.staging import Staging, TableStaging
from flowrt.datasets.tables.dataset import Dataset
from flowrt.datasets.tables.results import Result
from flowrt.datasets.tables.sources import TextOptions
from flowrt.datasets.tables.storage import locate
from flowrt.datasets.tables.transform import Function, Transform
from flowrt.datasets.tasks import Tasks, same_files
from flowrt.datasets.workspace import Workspace


@dataclass(frozen=True)
class JobOptions:
    keep: Sequence[str] = ()
    on_error: str = "raise"
    text: TextOptions = TextOptions()  # noqa: RUF009 (it is frozen)
    batch_size: int | None = None
    parts: bool | str = False
    """True, or the parts' format."""
    part_rows: int | None = None
    overwrite: bool = False


class Job:
    def __init__(
        self,
        computation: Computation,
        executor: Executor,
        locations: Mapping[str, Any],
        options: JobOptions,
    ) -> None:
        self._computation, self._executor, self._options = computation, executor, options
        in_files = all(map(is_location, locations.values()))
        self._tasks = tasks = Tasks(executor, use_workers=bool(options.parts) and in_files)
        self._inputs = Inputs(computation, locations, options.keep, options.text, tasks.map_files)
        self._dataset = data = self._inputs.dataset
        tasks.constants = self._inputs.whole
        prepare = partial(_prepare, computation.outputs, options.on_error, computation.labels)
        self._transform: Transform
        self._transform, self._row = self._on_first_rows(prepare, data)
        self._batch_size = options.batch_size or sizing.batch_size(
            computation, data.rows, self._row
        )

    def _on_first_rows(self, task: Any, item: Any) -> Any:
        first = self._dataset.split(0, min(self._dataset.rows, sizing.USUAL_BATCH_SIZE))
        [(_, result)] = self._tasks.map(task, [item], lambda _: same_files(first.files))
        return result

    def results(self, start: int = 0) -> Iterator[Result]:
        """Each batch's results from this row on, in order. This process reads the rows."""
        batches = self._dataset.split(start, self._dataset.rows).batches(self._batch_size)
        apply = self._transform.apply
        finished = self._tasks.map_here(lambda function, _, batch: apply(function, batch), batches)
        with closing(finished):
            yield from (result for _, result in finished)

    def write(self, output: str | os.PathLike[str], on_progress: Progress) -> Summary:
        write = self._write_parts if self._options.parts else self._write_whole
        return write(output, on_progress)

    def _identify(self) -> tuple[dict[str, Any], InputDigests]:
        """What must match for a job to resume. Defaults are left out, as earlier releases did."""
        options = self._options
        inputs, digests = self._inputs.identify(self._tasks.map_files)
        usual_text = asdict(TextOptions())
        return {
            **self._computation.identity(),
            **inputs,
            "choice of outputs": list(self._computation.outputs),
            # A batch only grows by itself where its size cannot change the results.
            "batch size": options.batch_size or sizing.usual_batch_size(self._computation),
            **({"choice for bad rows": options.on_error} if self._transform.skips else {}),
            **{
                key: value
                for key, value in asdict(options.text).items()
                if value != usual_text[key]
            },
        }, digests

    def _write_whole(self, output: str | os.PathLike[str], on_progress: Progress) -> Summary:
        data, transform = self._dataset, self._transform
        names = [*data.kept, *transform.names, *["error"] * transform.skips]
        destination = Destination(locate(output), names, transform.labels, self._options.text)
        self._inputs.protect(destination.targets)
        workspace = Workspace(destination, overwrite=self._options.overwrite)
        identity, digests = self._identify()
        local = {n: c for n, c in self._inputs.contents.items() if isinstance(c, LocalFiles)}
        resumed = data.rows
        with workspace.claimed(
            identity, partial(migration.upgraded, current=identity, inputs=local)
        ):
            if not workspace.is_assembled:
                # Arrays hold neither nulls nor every type that a kept column may have.
                as_tables = destination.table_format and len(names) > len(transform.names)
                staging = (TableStaging if as_tables else Staging)(
                    workspace.folder, names, data.rows
                )
                resumed = staging.rows
                on_progress(staging.rows, data.rows)
                for result in () if staging.is_complete else self.results(staging.rows):
                    staging.append([result.table()] if as_tables else [*result.arrays().values()])
                    on_progress(staging.rows, data.rows)
                if changed := digests.changed():
                    workspace.discard()
                    raise input_changed(changed)
                bad_rows = staging.count_errors() if transform.skips else 0
                axes = self._computation.output_axes
                workspace.keep(destination.assemble(staging, axes, workspace.folder), bad_rows)
            bad_rows, written = workspace.bad_rows, workspace.publish()
        return Summary(data.rows, resumed, bad_rows, written)

    def _write_parts(self, output: str | os.PathLike[str], on_progress: Progress) -> Summary:
        computation, data, options = self._computation, self._dataset, self._options
        root, batch = locate(output), self._batch_size
        kind = parts_format(root, options.parts)
        self._inputs.protect([root])
        folder = PartsFolder(root, kind, overwrite=options.overwrite)
        identity, digests = self._identify()
        rows = options.part_rows or sizing.part_rows(
            computation, data.rows, self._row, batch, self._executor.slots()
        )
        batch = (
            batch if options.batch_size or not computation.rows_are_separate else min(batch, rows)
        )
        writer: TableParts | ZarrParts
        if kind == "zarr":
            first = data.split(0, min(data.rows, batch))
            forms = self._on_first_rows(partial(ZarrParts.forms_of, self._transform), first)
            writer = ZarrParts(self._transform, forms, computation.output_axes, data.rows)
            plan = writer.plan(rows, batch)
        else:
            writer = TableParts(self._transform, kind, options.text.separator)
            separate = computation.rows_are_separate
            edges = sizing.part_edges(data, rows, batch, rows_are_separate=separate)
            plan = {"edges": edges, "batch": batch}
        with folder.claimed(identity | {"format of parts": kind}, plan):
            return write_parts(data, folder, writer, self._tasks, digests, on_progress)


def _prepare(
    outputs: Sequence[str],
    on_error: str,
    labels: Mapping[str, Sequence[Any]],
    function: Function,
    _: Callable[[], None],
    dataset: Dataset,
) -> tuple[Transform, sizing.RowSize]:
    found = Transform.prepare(dataset, function, outputs=outputs, on_error=on_error, labels=labels)
    return found, sizing.RowSize.of(dataset)
