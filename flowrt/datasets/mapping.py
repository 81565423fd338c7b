"""`map_dataset`: the one way in, for a session and for anything else that has a function."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from flowrt.datasets.common import Progress
from flowrt.datasets.computation import Computation, Executor
from flowrt.datasets.frames import as_frame, is_dask_frame, map_dask_frame
from flowrt.datasets.job import Job, JobOptions
from flowrt.datasets.tables.text import TextOptions
from flowrt.errors import InvalidArgument


def map_dataset(
    computation: Computation,
    executor: Executor,
    source: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    keep: Sequence[str] = (),
    on_error: str = "raise",
    parts: bool | str = False,
    batch_size: int | None = None,
    part_rows: int | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    on_progress: Progress | None = None,
) -> Any:
    """A `Summary` of what was written to `output`, or without one a DataFrame."""
    options = JobOptions(
        keep=list(dict.fromkeys([keep] if isinstance(keep, str) else map(str, keep))),
        keeps_paths=not str(output).lower().endswith(".npy"),
        on_error=on_error,
        text=TextOptions(separator, encoding),
        batch_size=batch_size,
        parts=parts or part_rows is not None,
        part_rows=part_rows,
        overwrite=overwrite,
        on_progress=on_progress or (lambda *_: None),
    )
    if output is None and options.parts:
        raise InvalidArgument("parts need an output folder")
    if output is None and is_dask_frame(source) and not computation.whole_inputs:
        return map_dask_frame(source, computation, executor.portable_function(), options)
    locations = locations_of(source)
    if any(map(is_dask_frame, locations.values())):
        raise InvalidArgument(
            "a Dask DataFrame must be the only source, and takes no output; "
            "write the DataFrame that comes back, as with its to_parquet"
        )
    job = Job(computation, executor, locations, options)
    return as_frame(source, job.dataset, job.results) if output is None else job.write(output)


def locations_of(source: Any) -> dict[str, Any]:
    """A source for each input, and under "" one for all others."""
    return dict(source) if isinstance(source, Mapping) else {"": source}
