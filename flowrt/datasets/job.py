"""One pass of a model over a data set: read, run, stage and publish."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.api.batches import Batching, unequal
from flowrt.api.session import InferenceSession
from flowrt.datasets import identity, migration
from flowrt.datasets.destinations import Destination
from flowrt.datasets.sources import in_batches, open_source, read_whole, split_location
from flowrt.datasets.staging import Staging
from flowrt.datasets.workspace import Workspace
from flowrt.errors import Fail, InvalidArgument
from flowrt_kernels.dtypes import Array, storable
from flowrt_kernels.specs import Value, describe

DEFAULT_BATCH_SIZE = 32


class Job:
    def __init__(
        self,
        session: InferenceSession,
        locations: Mapping[str, str],
        destination: Path,
        batch_size: int | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """`locations` has a file, or `file:part`, for each input."""
        engine = session._engine
        engine.feeds.check_names(locations)
        self._session = session
        self._batching = batching = Batching(engine, session._checked_names(outputs))
        self.names = batching.names
        self.destination = Destination(destination, self.names)
        self._sources = {
            name: open_source(locations[name], name, engine.model.inputs[name], axis)
            for name, axis in batching.input_axes.items()
            if name in locations
        }
        self._whole = {
            name: read_whole(location, name)
            for name, location in locations.items()
            if name not in self._sources
        }
        self._inputs = {name: _one_file(locations[name]) for name in self._whole}
        self._inputs |= {name: (s.path, s.files) for name, s in self._sources.items()}
        self._protect_inputs()
        self.rows = self._count_rows()
        fixed = batching.fixed or 1
        self.batch_size = batch_size or -(-DEFAULT_BATCH_SIZE // fixed) * fixed
        self.resumed_rows = 0

    def _count_rows(self) -> int:
        lengths = {name: source.rows for name, source in self._sources.items()}
        if not lengths:
            raise InvalidArgument("none of the model's inputs has rows to divide into batches")
        if len(set(lengths.values())) > 1:
            raise unequal(lengths)
        return next(iter(lengths.values()))

    def _protect_inputs(self) -> None:
        targets = [target.resolve() for target in self.destination.targets]
        for name, (path, files) in self._inputs.items():
            inside = any(target.is_relative_to(path.resolve()) for target in targets)
            read = map(Path.resolve, [path, *filter(Path.exists, files())])
            if inside or any(file.is_relative_to(target) for file in read for target in targets):
                raise InvalidArgument(f"the results would be written over the input {name!r}")

    def _identity(self, digests: Mapping[Path, str]) -> dict[str, object]:
        """What must match for a job to resume. The keys appear in the error when it does not."""
        model, settings = self._session._engine.model, self._session._engine.settings
        parts = {name: source.selection for name, source in self._sources.items()}
        fabric = identity.file_digest(settings.fabric)
        placement = [*map(list, settings.placement)]
        # Defaults are left out, so that state saved without these keys still matches.
        kernels = {} if settings.kernels == "vector" else {"choice of kernels": settings.kernels}
        precision = {} if settings.precision == "float32" else {"precision": settings.precision}
        return {
            "model": [identity.model_digest(model), identity.attributes_digest(model)],
            "input": {n: [digests[p], parts.get(n, "")] for n, (p, _) in self._inputs.items()},
            "choice of outputs": self.names,
            "batch size": self.batch_size,
            "device": [settings.device, placement, fabric, settings.wafer_dtype],
            **kernels,
            **precision,
        }

    def run(self, on_progress: Callable[[int], None], *, overwrite: bool = False) -> None:
        """`on_progress` gets counts of saved rows, starting with those of earlier runs."""
        workspace = Workspace(self.destination, overwrite=overwrite)
        inputs = identity.InputDigests(dict(self._inputs.values()))
        current = self._identity(inputs.digests)
        upgrade = partial(migration.upgraded, current=current, inputs=self._inputs)
        with workspace.claimed(current, upgrade):
            self.resumed_rows = self.rows
            if not workspace.is_assembled:
                staging = Staging(workspace.folder, self.names, self.rows)
                self.resumed_rows = staging.rows
                on_progress(staging.rows)
                self._compute(staging, on_progress)
                if changed := inputs.changed():
                    workspace.discard()
                    raise Fail(f"{str(changed)!r} changed while the job read it; run the job again")
                axes = self._batching.output_axes
                workspace.keep(self.destination.assemble(staging.columns, axes, workspace.folder))
            workspace.publish()

    def _compute(self, staging: Staging, on_progress: Callable[[int], None]) -> None:
        if staging.is_complete:
            return
        start, axes = staging.rows, self._batching.output_axes
        for results in self._session.map(self._batches(start), self.names, first_row=start):
            length = min(self.batch_size, self.rows - staging.rows)
            outputs = zip(self.names, results, axes, strict=True)
            staging.append([_as_rows(name, value, axis, length) for name, value, axis in outputs])
            on_progress(staging.rows)

    def _batches(self, start: int) -> Iterator[dict[str, Any]]:
        axes = self._batching.input_axes
        readers = [
            in_batches(name, source.blocks(start), self.batch_size)
            for name, source in self._sources.items()
        ]
        for parts in zip(*readers, strict=True):
            named = zip(self._sources, parts, strict=True)
            yield self._whole | {name: np.moveaxis(part, 0, axes[name]) for name, part in named}


def _one_file(location: str) -> tuple[Path, identity.Listing]:
    path, _ = split_location(location)
    return path, lambda: [path]


def _as_rows(name: str, value: Value, axis: int, length: int) -> Array:
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        # A classifier's probabilities by label, in the model's order of labels.
        value = np.array([[*row.values()] for row in value], np.float32)
    if not isinstance(value, np.ndarray) or value.shape[axis : axis + 1] != (length,):
        raise InvalidArgument(
            f"output {name!r} is {describe(value)} for a batch of {length} rows, so it has no row "
            "for each; choose the other outputs with --only"
        )
    return storable(np.moveaxis(value, axis, 0))
