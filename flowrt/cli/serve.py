"""`flowrt serve`: models and pipelines behind HTTP."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flowrt.api.session import InferenceSession
from flowrt.cli import flags
from flowrt.cli.inputs import read_inputs
from flowrt.cli.map import parse_settings
from flowrt.cli.output import notice
from flowrt.errors import InvalidArgument
from flowrt.pipelines import Pipeline, pipeline
from flowrt.pipelines.lookup import pipeline_class
from flowrt.schedule.local.schedulers import LOCAL_SCHEDULERS

if TYPE_CHECKING:
    from flowrt.serve.limits import Limits
    from flowrt.serve.repository import Source


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]MODEL...",
            help="Model files, URLs, hf://owner/repo/path, or folders in Triton's layout.",
            show_default=False,
        ),
    ],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    pipelines: Annotated[
        list[str] | None,
        Option(
            "--pipeline",
            metavar="[NAME=]PIPELINE",
            help="embed, classify, rerank, generate or module:Class, for one model or for all.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="[NAME:]SETTING=VALUE", help="A setting of the pipelines, or one's."
        ),
    ] = None,
    examples: Annotated[
        list[str] | None,
        Option(
            "--example",
            metavar="[NAME=]FILE",
            help="Inputs for the first run: .npy or .npz, or a pipeline's columns as .json.",
        ),
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Time every run, and show the latest at /report.")
    ] = False,
    access_log: Annotated[bool, Option("--access-log", help="Log each request.")] = False,
    limits: Annotated[
        list[str] | None,
        Option("--limit", metavar="LIMIT=N", help="As in queue=64, or body_bytes=8MiB."),
    ] = None,
    *,
    shared: flags.SessionFlags,
) -> None:
    """Serve models over the Open Inference Protocol, and pipelines over OpenAI's routes too.

    Set FLOWRT_API_KEY to require a key.
    """
    from flowrt.serve import ModelEntry, create_app, server
    from flowrt.serve.app import API_KEY_VARIABLE, checked_key
    from flowrt.serve.limits import parse_limits
    from flowrt.serve.sources import find_sources

    chosen, key, sources = parse_limits(limits or ()), checked_key(None), find_sources(models)
    names = [source.name for source in sources]
    kinds, files = _by_name("--pipeline", pipelines, names), _by_name("--example", examples, names)
    own_settings = _settings_by_name(settings, kinds)
    with ExitStack() as stack:
        listener = stack.enter_context(server.bind(host, port))
        if key is None and not server.is_loopback(listener):
            notice(f"Anyone who can reach this machine can use the models. Set {API_KEY_VARIABLE}.")
        entries = []
        for source in sources:
            name = source.name
            model = _open(source, kinds.get(name), own_settings.get(name, {}), shared)
            stack.callback(model.close)
            entry = ModelEntry(
                name,
                model,
                version=source.version,
                limits=replace(chosen, queue=source.queue or chosen.queue),
                max_batch_size=source.max_batch_size,
                example=_example(model, files[name], chosen) if name in files else None,
            )
            entries.append(entry)
        app = create_app(entries, limits=chosen, report=report)
        server.run(app, listener, access_log=access_log)


def _by_name(flag: str, values: Sequence[str] | None, names: Collection[str]) -> dict[str, str]:
    """A value without a name is for every model that has none of its own."""
    from flowrt.serve.sources import split_name

    given: dict[str | None, str] = {}
    for name, value in map(split_name, values or ()):
        if name is not None and name not in names:
            known = ", ".join(map(repr, dict.fromkeys(names)))
            raise InvalidArgument(f"{flag}: no model is named {name!r}; they are {known}")
        if given.setdefault(name, value) != value:
            raise InvalidArgument(
                f"{flag} is given twice; give each model its own, as NAME={value}"
            )
    return {name: value for name in names if (value := given.get(name, given.get(None, "")))}


def _settings_by_name(
    values: Sequence[str] | None, kinds: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    given: dict[str, list[str]] = {name: [] for name in ["", *kinds]}
    for value in values or ():
        name = value.partition("=")[0].rpartition(":")[0]
        if not kinds or name not in given:
            raise InvalidArgument(f"--set {value} needs a model that has a --pipeline")
        given[name].append(value.removeprefix(f"{name}:"))
    return {name: parse_settings(given[""] + given[name]) for name in kinds}


def _open(
    source: Source, kind: str | None, settings: Mapping[str, Any], shared: flags.SessionFlags
) -> InferenceSession | Pipeline:
    from flowrt.pipelines.generation import Generate

    if kind is None and Path(source.location).is_dir():
        raise InvalidArgument(
            f"{source.location!r} is a folder, but not in Triton's layout, NAME/1/model.onnx; "
            "name a model file in it, or add --pipeline"
        )
    if kind is None:
        return shared.open(source.location)
    found = pipeline_class(kind)
    generates = isinstance(found, type) and issubclass(found, Generate)
    if generates and shared.scheduler not in LOCAL_SCHEDULERS:
        notice(f"{source.name} runs here, not on the cluster: each token needs the one before it.")
        shared = replace(shared, scheduler="threads")
    return pipeline(kind, source.location, shared.options(), **settings)


def _example(model: InferenceSession | Pipeline, file: str, limits: Limits) -> Any:
    from starlette.exceptions import HTTPException

    from flowrt.serve.bodies import read_json
    from flowrt.serve.models.columns import read_columns

    if isinstance(model, InferenceSession):
        return read_inputs(model, [file])
    data = read_json(Path(file).read_bytes(), repr(file))
    try:
        return read_columns(model, data, limits)
    except (InvalidArgument, HTTPException) as error:
        raise InvalidArgument(f"--example {file}: {error}") from None
