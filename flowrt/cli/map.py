"""`flowrt map`: a model over a data set, which the same command resumes after a crash."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import free_sizes
from flowrt.cli.output import notice, print_json, say
from flowrt.errors import Fail, InvalidArgument

# Where there is no terminal to draw a bar on, such as in a log.
_SECONDS_PER_LINE = 10
_RESUMABLE = "Finished batches are kept, and the same command resumes."


def map(
    model: flags.Model,
    inputs: Annotated[
        list[str],
        Option(
            "--input",
            "-i",
            metavar="NAME=SOURCE",
            help="An .npy file, a Zarr array or group, or Parquet, as FILE or FILE:COLUMN.",
        ),
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="A folder, or a path ending in .npy, .zarr or .parquet."),
    ],
    batch_size: Annotated[int | None, Option(min=1, help="Rows a batch. 32 by default.")] = None,
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep this output, and not all of them.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace finished results, or another job's unfinished.")
    ] = False,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Run a model over a data set, in batches. The same command resumes an interrupted job."""
    from flowrt.datasets.job import Job

    with shared.open(model) as session:
        free_sizes(session, dims, {})
        locations = _locations(inputs, [arg.name for arg in session.get_inputs()])
        job = Job(session, locations, output, batch_size, only and list(dict.fromkeys(only)))
        try:
            with _progress(job.rows) as show:
                job.run(show, overwrite=overwrite)
        except KeyboardInterrupt:
            notice(f"Stopped. {_RESUMABLE}")
            raise
        except OSError as error:
            raise Fail(f"{error}. {_RESUMABLE}") from error
    written = [str(target) for target in job.destination.targets]
    if json:
        print_json({"rows": job.rows, "resumed_rows": job.resumed_rows, "written": written})
    else:
        say(f"Wrote {job.rows:,} rows to {', '.join(written)}")


def _locations(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """A source without a name serves every input that has none of its own."""
    located: dict[str, str] = {}
    for argument in arguments:
        name, _, location = argument.partition("=")
        if Path(argument).exists() or not location:
            name, location = "", argument
        if name in located:
            raise InvalidArgument(f"{f'the input {name!r}' if name else 'a source'} is given twice")
        located[name] = location
    if (shared := located.pop("", None)) is None:
        return located
    others = [name for name in names if name not in located]
    if not others or (len(others) > 1 and shared.lower().endswith(".npy")):
        raise InvalidArgument(
            f"say which input {shared!r} is, as NAME={shared}; "
            f"the model's inputs are {', '.join(repr(name) for name in names)}"
        )
    return located | {name: shared if len(others) == 1 else f"{shared}:{name}" for name in others}


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task, last_line = bar.add_task("rows", total=total), 0.0

    def show(rows: int) -> None:
        nonlocal last_line
        if not last_line:
            if rows:
                notice(f"Resuming after {rows:,} finished rows.")
            bar.reset(task, completed=rows)
            bar.start()
            last_line = monotonic()
        bar.update(task, completed=rows)
        if not console.is_terminal and monotonic() > last_line + _SECONDS_PER_LINE:
            notice(f"{rows:,} of {total:,} rows")
            last_line = monotonic()

    try:
        yield show
    finally:
        if last_line:
            bar.stop()
