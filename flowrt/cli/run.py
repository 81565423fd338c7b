"""`flowrt run`: one inference, from and to NumPy files."""

import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import free_sizes, read_inputs
from flowrt.cli.output import notice, print_json, print_table
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING, Array, storable
from flowrt_kernels.specs import Value, describe

_VALUES_SHOWN = 6


def run(
    model: flags.Model,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .npz file, or .npy for a single output.")
    ] = None,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Run a model once on the given inputs."""
    flags.check_destination(output, (".npz", ".npy"))
    with shared.open(model) as session:
        names = [arg.name for arg in session.get_outputs()]
        if output is not None and output.suffix.lower() == ".npy" and len(names) != 1:
            raise InvalidArgument(f"the model has {len(names)} outputs, so --output needs .npz")
        feeds = read_inputs(session, inputs)
        free_sizes(session, dims, feeds)
        results = dict(zip(names, session.run(None, feeds), strict=True))
    if output is not None:
        _save(output, {k: a for name, v in results.items() for k, a in _arrays(name, v).items()})
        notice(f"Wrote {output}")
    if json:
        print_json({"outputs": {n: _summary(v, whole=output is None) for n, v in results.items()}})
    else:
        rows = [(name, describe(value), _preview(value)) for name, value in results.items()]
        print_table("Outputs", ("name", "type", "first values"), rows)


def _arrays(name: str, value: Value) -> dict[str, Array]:
    """A value as arrays that `numpy.load` reads without pickle or extra packages."""
    if value is None:
        return {}
    if isinstance(value, dict):
        keys, values = np.array(list(value)), np.array(list(value.values()))
        return {f"{name}.keys": keys, f"{name}.values": values}
    if isinstance(value, list):
        parts = (_arrays(f"{name}.{index}", item) for index, item in enumerate(value))
        return {key: array for part in parts for key, array in part.items()}
    if value.dtype == STRING:
        return {name: value.astype(str)}
    return {name: storable(value)}


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            if path.suffix.lower() == ".npz":
                # Not numpy.savez, which takes names such as "file" for its own arguments.
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
            elif len(arrays) == 1:
                np.save(file, next(iter(arrays.values())))
            else:
                raise InvalidArgument("the output is not one tensor, so --output needs .npz")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _summary(value: Value, *, whole: bool) -> object:
    if isinstance(value, list):
        return [_summary(item, whole=whole) for item in value]
    if not isinstance(value, np.ndarray):
        return _as_json(value)
    about = {"dtype": value.dtype.name, "shape": value.shape}
    return about | {"values": _as_json(value.tolist())} if whole else about


def _as_json(data: object) -> object:
    """JSON has no NaN, infinity or complex numbers, so they become words and pairs."""
    match data:
        case list():
            return [_as_json(item) for item in data]
        case dict():
            return {key: _as_json(item) for key, item in data.items()}
        case complex():
            return _as_json([data.real, data.imag])
        case float() if not math.isfinite(data):
            return str(data)
    return data


def _preview(value: Value) -> str:
    if not isinstance(value, np.ndarray):
        return ""
    first = value.ravel()[:_VALUES_SHOWN].tolist()
    shown = " ".join(f"{item:.5g}" if isinstance(item, float) else repr(item) for item in first)
    return f"{shown} …" if value.size > _VALUES_SHOWN else shown
