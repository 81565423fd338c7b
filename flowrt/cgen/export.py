"""The entry point of C export: lowers a model, and writes its source, header and weights."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.cgen.emitter import Emitter
from flowrt.cgen.interface import Port, lower_model
from flowrt.cgen.names import Names, stem
from flowrt.cgen.prepare import prepare
from flowrt.cgen.program import CFunction
from flowrt.cgen.settings import Settings, Storage
from flowrt.cgen.text import helpers_called_by, render
from flowrt.cgen.weights import Weights
from flowrt.errors import InvalidArgument
from flowrt.formats import ModelSource, load_model
from flowrt_kernels.dtypes import DType

# What follows the prefix in the names that the templates declare.
_DECLARED = ("run", "workspace", "weights", "status")
# Every file of an export has this in its first bytes.
_MARK, _MARK_WITHIN = b"flowrt", 64


class Stages(dict[str, float]):
    """The seconds spent on each stage."""

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[stage] = self.get(stage, 0) + time.perf_counter() - start


@dataclass(frozen=True)
class Export:
    prefix: str
    files: Mapping[str, Path]
    """By role: source, header, and perhaps weights and testbench."""
    inputs: list[Port]
    outputs: list[Port]
    workspace_bytes: int
    weight_bytes: int
    dtypes: frozenset[DType]
    """Of all the tensors that the code touches."""
    stages: Stages
    context: Mapping[str, object]
    """What the templates are given."""

    def write(self, role: str, path: Path) -> None:
        _write(path, (piece.encode() for piece in render(f"{role}.c", **self.context)))


def export(source: ModelSource, path: Path, settings: Settings) -> Export:
    """Write `path` and the files that go with it. Nothing is written if the model is refused."""
    prefix, files, stages = _prefix(path, settings.name), _files(path, settings), Stages()
    names = Names(*(f"{prefix}_{suffix}" for suffix in _DECLARED))
    program = CFunction(prefix)
    with stages.timing("load"):
        model = load_model(source)
    with stages.timing("rewrite"):
        graph = prepare(model, settings.dims)
    with stages.timing("lower"):
        emit = Emitter(program, np.dtype(str(settings.accumulate)))
        inputs, outputs = lower_model(emit, graph, model.outputs, names)
    with stages.timing("plan memory"):
        role = f"{prefix}_w" if settings.weights == Storage.SOURCE else "w"
        holder = "weights->" if settings.weights == Storage.BINARY else ""
        weights = Weights(program.buffers, names, role, holder)
        context = _context(program, weights, inputs, outputs)
    context |= {"settings": settings, "files": {role: file.name for role, file in files.items()}}
    weight_bytes = weights.file_bytes if settings.weights == Storage.BINARY else weights.nbytes
    workspace_bytes = context["workspace_bytes"]
    dtypes = frozenset(buffer.dtype for buffer in program.buffers)
    context["weight_bytes"] = weight_bytes
    done = Export(
        prefix, files, inputs, outputs, workspace_bytes, weight_bytes, dtypes, stages, context
    )
    with stages.timing("write"):
        for role, file in files.items():
            if file.suffix == ".bin":
                _write(file, weights.file())
            else:
                done.write(role, file)
    return done


def _context(
    program: CFunction, weights: Weights, inputs: list[Port], outputs: list[Port]
) -> dict[str, Any]:
    pools = program.place_temporaries()
    functions = program.functions()
    used = {buffer.address.removeprefix("&") for buffer in program.buffers}
    parameters = [name for port in inputs + outputs for name in (port.identifier, port.flag)]
    conversions = [port.element.store for port in inputs] + [port.element.load for port in outputs]
    return {
        "prefix": program.prefix,
        "PREFIX": program.prefix.upper(),
        "inputs": inputs,
        "outputs": outputs,
        "pools": pools,
        "workspace_bytes": sum(pool.nbytes for pool in pools) or 1,
        "weights": weights,
        "helpers": helpers_called_by("".join(functions)),
        "bench_helpers": helpers_called_by(" ".join(conversions)),
        "functions": functions,
        "has_products": any("VECTOR_LOOP" in function for function in functions),
        "unused": ["work"] * (not pools) + [n for n in parameters if n and n not in used],
        "body": program.body(),
    }


def _prefix(path: Path, name: str | None) -> str:
    if name is None:
        name = stem(path.stem, "model")
        return name if name[0].isalpha() else f"model_{name}"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,29}", name):
        raise InvalidArgument(
            f"--name must be a letter, then at most 29 letters, digits or underscores; got {name!r}"
        )
    return name


def _files(path: Path, settings: Settings) -> dict[str, Path]:
    if not re.fullmatch(r"[\w.,+=() -]+", path.name):
        raise InvalidArgument(
            f"--output: {path.name!r} cannot stand in an #include; "
            "use letters, digits, spaces and _.,+=()-"
        )
    beside = {"header": path.with_suffix(".h")}
    if settings.weights != Storage.INLINE:
        suffix = "bin" if settings.weights == Storage.BINARY else "c"
        beside["weights"] = path.with_name(f"{path.stem}_weights.{suffix}")
    if settings.testbench:
        beside["testbench"] = path.with_name(f"{path.stem}_testbench.c")
    for file in beside.values():
        _require_ours(file)
    return {"source": path, **beside}


def _require_ours(file: Path) -> None:
    """Refuse to overwrite a file that no export wrote, since the user named only the source."""
    if file.exists():
        with file.open("rb") as stream:
            start = stream.read(_MARK_WITHIN)
        if start and _MARK not in start:
            raise InvalidArgument(
                f"{str(file)!r} exists and is not from an export; move it or change --output"
            )


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    """A write that fails leaves the earlier file as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            stream.writelines(pieces)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
