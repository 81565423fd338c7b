"""The `flowrt` command."""

import io
import logging
import sys

import typer

from flowrt.cli import (
    bench,
    demo,
    doctor,
    export_c,
    flags,
    generate,
    map,
    place,
    plan,
    profile,
    run,
    serve,
    verify,
    warm,
)
from flowrt.cli.output import notice
from flowrt.errors import FlowrtError
from flowrt.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    *(demo.demo, run.run, plan.plan, profile.profile, verify.verify),
    *(bench.bench, map.map, generate.generate, serve.serve, place.place),
    *(warm.warm, doctor.doctor, export_c.export_c),
):
    app.command()(flags.with_session_flags(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"flowrt {__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Run ONNX models, and see what ran where and for how long."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(self.format(record))


def main() -> None:
    # A console or a pipe may lack characters that a model's names have, as is usual on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("flowrt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Notices())
    try:
        app(prog_name="flowrt")
    except (FlowrtError, OSError, MemoryError) as error:
        notice(f"flowrt: {error}")
        sys.exit(1)
