"""`flowrt map`: a model over a data set, which the same command resumes after a crash."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from json import loads
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import free_sizes
from flowrt.cli.output import notice, print_json, say
from flowrt.display.names import counted
from flowrt.errors import Fail, InvalidArgument
from flowrt.pipelines import Pipeline
from flowrt.pipelines import pipeline as open_pipeline

# Where there is no terminal to draw a bar on, such as in a log.
_SECONDS_PER_LINE = 10
_RESUMABLE = "Finished batches are kept, and the same command resumes."

Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A setting of the pipeline. VALUE is JSON or text."),
]


def map(
    model: flags.Model,
    inputs: Annotated[
        list[str],
        Option(
            "--input",
            "-i",
            metavar="[NAME=]SOURCE",
            help="A path, glob or URL of Parquet, CSV, JSON Lines, .npy or Zarr, with any :COLUMN.",
        ),
    ],
    output: Annotated[
        str,
        Option("--output", "-o", help="A folder, or a .npy, .zarr, .parquet, .csv or .jsonl."),
    ],
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows a batch. By default 32, or more if they are light.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep this output, and not all of them.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace finished results, or another job's unfinished.")
    ] = False,
    dims: flags.Dims = None,
    *,
    pipeline: Annotated[
        str | None,
        Option(metavar="NAME", help="embed, classify, rerank, generate, or your own module:Class."),
    ] = None,
    settings: Settings = None,
    keep: Annotated[
        list[str] | None, Option(metavar="[NAME=]COLUMN", help="Copy this column to the results.")
    ] = None,
    on_error: Annotated[
        str, Option(metavar="raise|skip", help="With skip, a bad row gets its reason as `error`.")
    ] = "raise",
    parts: Annotated[
        bool, Option("--parts", help="Make the output a folder of parts, which the workers write.")
    ] = False,
    parts_format: Annotated[
        str | None,
        Option(
            metavar="parquet|csv|jsonl|zarr", help="By default the output's suffix, or parquet."
        ),
    ] = None,
    part_rows: Annotated[int | None, Option(min=1, help="About this many rows a part.")] = None,
    separator: Annotated[str | None, Option(help="Between the fields of CSV files.")] = None,
    encoding: Annotated[str, Option(help="Of the text files that are read.")] = "utf-8",
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Run a model over a data set, in batches. The same command resumes an interrupted job."""
    if pipeline and dims:
        raise InvalidArgument("--dim applies to a model's tensors, and not to a pipeline")
    if settings and not pipeline:
        raise InvalidArgument("--set needs --pipeline")
    opened = (
        open_pipeline(pipeline, model, shared.options(), **parse_settings(settings))
        if pipeline
        else shared.open(model)
    )
    with opened:
        if isinstance(opened, Pipeline):
            locations = _locations(inputs, opened.reads)
        else:
            free_sizes(opened, dims, {})
            locations = _locations(inputs, [arg.name for arg in opened.get_inputs()])
        try:
            with _progress() as show:
                summary = opened.map_dataset(
                    locations,
                    output,
                    keep=keep or (),
                    on_error=on_error,
                    parts=parts_format or parts,
                    batch_size=batch_size,
                    part_rows=part_rows,
                    separator=separator,
                    encoding=encoding,
                    overwrite=overwrite,
                    on_progress=show,
                    output_names=only or None,
                )
        except KeyboardInterrupt:
            notice(f"Stopped. {_RESUMABLE}")
            raise
        except OSError as error:
            raise Fail(f"{error}. {_RESUMABLE}") from error
    if json:
        applies = {"bad_rows": on_error == "skip", "counts": bool(summary.counts)}
        print_json({key: fact for key, fact in asdict(summary).items() if applies.get(key, True)})
        return
    say(f"Wrote {summary.rows:,} rows to {', '.join(summary.written)}")
    if on_error == "skip":
        advice = "; the column 'error' has the reasons" if summary.bad_rows else ""
        say(f"Skipped {counted(summary.bad_rows, 'bad row')}{advice}")


def parse_settings(arguments: Sequence[str] | None) -> dict[str, Any]:
    """A pipeline's settings, from the values of `--set`."""
    settings = {}
    for argument in arguments or ():
        name, equals, text = argument.partition("=")
        if not equals or not name or name in ("name", "model", "options"):
            raise InvalidArgument(f"--set takes a setting's NAME=VALUE, got {argument!r}")
        try:
            settings[name.replace("-", "_")] = loads(text)
        except (ValueError, RecursionError):
            settings[name.replace("-", "_")] = {"True": True, "False": False}.get(text, text)
    return settings


def _locations(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """A source without a name serves every input that has none of its own."""
    located: dict[str, str] = {}
    for argument in arguments:
        name, _, location = argument.partition("=")
        # A path or a URL may hold `=` too, as Hive's folders do.
        if Path(argument).exists() or not location or ("/" in name and name not in names):
            name, location = "", argument
        if name in located:
            raise InvalidArgument(f"{f'the input {name!r}' if name else 'a source'} is given twice")
        located[name] = location
    return located


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task, last_line = bar.add_task("rows"), 0.0

    def show(rows: int, total: int) -> None:
        nonlocal last_line
        if not last_line:
            if rows:
                notice(f"Resuming after {rows:,} finished rows.")
            bar.reset(task, total=total, completed=rows)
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
