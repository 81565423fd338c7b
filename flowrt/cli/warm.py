"""`flowrt warm`: fill the compile cache, as when building a container image."""

import os
import subprocess
import sys
import tempfile
from typing import Annotated

from typer import Argument, Option

from flowrt.cli import flags
from flowrt.cli.inputs import complete_inputs
from flowrt.cli.output import print_json, say
from flowrt.errors import Fail, InvalidArgument
from flowrt.pipelines import pipeline as open_pipeline
from flowrt_kernels.simd.compiler import batch, cache, host, kernel
from flowrt_kernels.simd.compiler.families import FAMILIES
from flowrt_kernels.simd.runtime import threads


def warm(
    model: Annotated[
        str | None, Argument(help="Compile only what this model needs.", show_default=False)
    ] = None,
    inputs: flags.Inputs = None,
    dims: flags.Dims = None,
    pipeline: Annotated[
        str | None, Option(metavar="NAME", help="Run the model as this pipeline.")
    ] = None,
    processor: Annotated[
        list[str] | None,
        Option(metavar="FAMILY", help=f"Compile for {', '.join(FAMILIES)} or all."),
    ] = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Compile the vector kernels, so that no later run has to."""
    if model is None and (inputs or dims or pipeline):
        raise InvalidArgument("--input, --dim and --pipeline need a model")
    if model is not None and processor:
        raise InvalidArgument(
            "--processor compiles every kernel, and takes no model: "
            "which kernels a model needs shows only when it runs on that processor"
        )
    # Runs get by without a cache, but filling it is this command's whole job.
    tempfile.TemporaryFile(dir=cache.made_directory()).close()
    if model is None:
        modules = _all_modules()
    else:
        _run_once(model, inputs, dims, pipeline, shared)
        loaded = [name for name, own in kernel.BY_MODULE.items() if any(k.is_loaded for k in own)]
        # The machine that runs the model may have more cores than this one.
        modules = [*{*loaded, threads.__name__}]
    if processor:
        for family in _families(processor):
            _warm_for(family)
        count = sum(len(kernel.BY_MODULE[name]) for name in modules)
    else:
        count = batch.compile_modules(modules)
    if json:
        print_json({"kernels": count, "cache": str(cache.directory())})
    else:
        say(f"{count} kernels are ready in {cache.directory()}")


def _all_modules() -> list[str]:
    from flowrt.backends.wse.placer import annealing

    return [*batch.all_modules(), annealing.__name__]


def _run_once(
    model: str,
    inputs: list[str] | None,
    dims: list[str] | None,
    pipeline: str | None,
    shared: flags.SessionFlags,
) -> None:
    if pipeline is None:
        with shared.open(model) as session:
            session.run(None, complete_inputs(session, inputs, dims))
        return
    with open_pipeline(pipeline, model, shared.options()) as opened:
        if not opened.warm_up():
            raise InvalidArgument(f"the pipeline {pipeline!r} has no example to run")


def _families(asked: list[str]) -> list[str]:
    if unknown := [name for name in asked if name not in (*FAMILIES, "all")]:
        raise InvalidArgument(f"--processor takes {', '.join(FAMILIES)} or all, got {unknown[0]!r}")
    own = [name for name, family in FAMILIES.items() if family.architecture == host.ARCHITECTURE]
    return [name for name in FAMILIES if name in asked or ("all" in asked and name in own)]


def _warm_for(family: str) -> None:
    """In a new process, since the kernels' source reads the features as it is imported."""
    command = [sys.executable, "-m", "flowrt", "warm"]
    environment = os.environ | {"FLOWRT_PROCESSOR": family}
    if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode:
        raise Fail(f"the kernels for {family} could not be compiled")
