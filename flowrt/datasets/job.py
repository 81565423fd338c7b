"""One pass of a function over a data set: open it, size the work, and write the results."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from flowrt.datasets import migration, sizing
from flowrt.datasets.common import Progress, Summary, input_changed
from flowrt.datasets.computation import USUAL_BATCH_SIZE, Check, Computation, Executor
from flowrt.datasets.destinations import Destination
from flowrt.datasets.identity import InputDigests, LocalFiles
from flowrt.datasets.inputs import Inputs, is_location
from flowrt.datasets.parts.folder import PartsFolder, parts_format
from flowrt.datasets.parts.job import write_parts
from flowrt.datasets.parts.writers import TableParts, ZarrParts
from flowrt.datasets.staging import Staging, TableStaging
from flowrt.datasets.tables.dataset import Dataset, open_dataset
from flowrt.datasets.tables.results import Result
from flowrt.datasets.tables.sources import TextOptions
from flowrt.datasets.tables.splits import Batch
from flowrt.datasets.tables.storage import locate
from flowrt.datasets.tables.transform import Function, Transform
from flowrt.datasets.tasks import Tasks, same_files
from flowrt.datasets.workspace import Workspace
from flowrt.errors import InvalidArgument


@dataclass(frozen=True)
class JobOptions:
    keep: Sequence[str]
    keeps_paths: bool
    """Whether the results for a folder of files begin with each file's path."""
    on_error: str
    text: TextOptions
    batch_size: int | None
    parts: bool | str
    """True, or the parts' format."""
    part_rows: int | None
    overwrite: bool
    on_progress: Progress

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise InvalidArgument(f"on_error must be 'raise' or 'skip', got {self.on_error!r}")
        for name in ("batch_size", "part_rows"):
            if (size := getattr(self, name)) is not None:
                if not hasattr(size, "__index__") or size < 1:
                    raise InvalidArgument(f"{name} must be a whole number from 1 up, got {size!r}")
                object.__setattr__(self, name, int(size))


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
        self.dataset = data = open_dataset(
            locations,
            computation.inputs,
            axes=computation.input_axes,
            keep=options.keep,
            keep_paths=options.keeps_paths,
            options=options.text,
            map_files=tasks.map_files,
        )
        self._inputs = Inputs(data, locations, computation.whole_inputs)
        tasks.constants = self._inputs.whole
        prepare = partial(_prepare, computation.outputs, options.on_error, computation.labels)
        self._transform: Transform
        self._transform, self._row = self._on_first_rows(prepare, data)
        self._batch_size = options.batch_size or sizing.batch_size(
            computation, data.rows, self._row
        )

    def _on_first_rows(self, task: Any, item: Any) -> Any:
        first = self.dataset.split(0, min(self.dataset.rows, USUAL_BATCH_SIZE))
        [(_, result)] = self._tasks.map(task, [item], lambda _: same_files(first.files))
        return result

    def results(self, dataset: Dataset, start: int = 0) -> Iterator[Result]:
        """Each batch's results from this row on, in order. This process reads the rows."""
        batches = dataset.split(start, dataset.rows).batches(self._batch_size)
        task = partial(_apply, self._transform)
        if self._computation.prepares_rows and self._executor.has_workers():
            finished = self._tasks.map_in_order(task, map(Batch.detached, batches))
        else:
            finished = self._tasks.map_here(task, batches)
        self._options.on_progress(start, dataset.rows)
        with closing(finished):
            for _, result in finished:
                yield result
                self._options.on_progress(start := start + result.rows, dataset.rows)

    def write(self, output: str | os.PathLike[str]) -> Summary:
        return self._write_parts(output) if self._options.parts else self._write_whole(output)

    def _identify(self) -> tuple[dict[str, Any], InputDigests]:
        """What must match for a job to resume. Defaults are left out, as earlier releases did."""
        options = self._options
        inputs, digests = self._inputs.identify(self._tasks.map_files)
        text, usual_text = asdict(options.text), asdict(TextOptions())
        identity = {
            **self._computation.identity(),
            **inputs,
            "choice of outputs": list(self._computation.outputs),
            # A batch only grows by itself where its size cannot change the results.
            "batch size": options.batch_size or self._computation.batch_size,
            **({"choice for bad rows": options.on_error} if self._transform.skips else {}),
            **{key: value for key, value in text.items() if value != usual_text[key]},
        }
        return json.loads(json.dumps(identity)), digests

    def _write_whole(self, output: str | os.PathLike[str]) -> Summary:
        data, transform = self.dataset, self._transform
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
                for result in () if staging.is_complete else self.results(data, resumed):
                    columns = [result.table()] if as_tables else [*result.arrays().values()]
                    staging.append(columns, result.counts)
                if changed := digests.changed():
                    workspace.discard()
                    raise input_changed(changed)
                axes = self._computation.output_axes
                made = destination.assemble(staging, axes, workspace.folder)
                workspace.keep(made, staging.counts)
            return Summary.of(data.rows, resumed, workspace.counts, workspace.publish())

    def _write_parts(self, output: str | os.PathLike[str]) -> Summary:
        computation, data, options = self._computation, self.dataset, self._options
        root, batch = locate(output), self._batch_size
        kind = parts_format(root, options.parts)
        self._inputs.protect([root])
        folder = PartsFolder(root, kind, overwrite=options.overwrite)
        identity, digests = self._identify()
        # Where its size cannot change the results, a batch shrinks to fit a short part.
        is_flexible = computation.rows_are_separate and not options.batch_size
        unit = min(batch, USUAL_BATCH_SIZE) if is_flexible else batch
        if options.part_rows:
            sizes = sizing.PartSizes(options.part_rows, options.part_rows)
        else:
            slots = self._executor.slots()
            sizes = sizing.PartSizes.of(computation, data.rows, self._row, unit, slots)
        if is_flexible:
            batch, unit = min(batch, sizes.rows), min(unit, sizes.rows)
        writer: TableParts | ZarrParts
        if kind == "zarr":
            first = data.split(0, min(data.rows, batch))
            forms = self._on_first_rows(partial(ZarrParts.forms_of, self._transform), first)
            writer = ZarrParts(self._transform, forms, computation.output_axes, data.rows)
            plan = writer.plan(sizes.rows, batch)
        else:
            writer = TableParts(self._transform, kind, options.text.separator)
            edges = sizes.edges(data, unit, rows_are_separate=computation.rows_are_separate)
            plan = {"edges": edges, "batch": batch}
        with folder.claimed(identity | {"format of parts": kind}, plan):
            return write_parts(data, folder, writer, self._tasks, digests, options.on_progress)


def _apply(transform: Transform, function: Function, _: Check, batch: Batch) -> Result:
    return transform.apply(function, batch)


def _prepare(
    outputs: Sequence[str],
    on_error: str,
    labels: Mapping[str, Sequence[Any]],
    function: Function,
    _: Check,
    dataset: Dataset,
) -> tuple[Transform, sizing.RowSize]:
    transform = Transform.prepare(dataset, function, outputs, on_error, labels)
    return transform, sizing.RowSize.of(dataset)
