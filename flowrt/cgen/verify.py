"""Compares the outputs of the compiled C with those of a flowrt session."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from flowrt.api.session import InferenceSession
from flowrt.cgen.bench import STRICT_FLAGS, Bench, Feeds
from flowrt.cgen.export import Export
from flowrt.cgen.interface import Port
from flowrt.errors import FlowrtError, InvalidArgument
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.specs import Value

# Where a narrow float rounds the other way, later nodes carry that difference on.
_ULPS = 8


class Difference(NamedTuple):
    output: str
    error: float
    """The largest error, relative to the output's largest value. Infinite if integers differ."""


def usual_tolerance(dtypes: Iterable[DType]) -> float:
    halves = [dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize == 2]
    return max([MATCH_TOLERANCE, *(_ULPS * float(ml_dtypes.finfo(d).eps) for d in halves)])


def trials(ports: Sequence[Port], given: Mapping[str, Array]) -> list[Feeds]:
    """The given inputs plus generated ones. A second trial omits the generated optionals."""
    if unknown := given.keys() - {port.name for port in ports}:
        raise InvalidArgument(f"--input: the C function has no input {min(unknown)!r}")
    random = np.random.default_rng(0)
    made_up = {port.name: _make_up(port, random) for port in ports if port.name not in given}
    absent = {port.name: None for port in ports if port.flag and port.name in made_up}
    full = {**given, **made_up}
    return [full, {**full, **absent}] if absent else [full]


def _make_up(port: Port, random: np.random.Generator) -> Array:
    if is_float(port.dtype):
        return np.asarray(random.standard_normal(port.shape), port.dtype)
    if port.dtype.kind in "iu" and port.dtype.itemsize == 1:
        return np.asarray(random.integers(1, 128, port.shape), port.dtype)
    # Ones are valid as token ids, as masks and as most indices.
    return np.ones(port.shape, port.dtype)


def compare(
    export: Export, session: InferenceSession, feeds: Sequence[Feeds], compiler: Sequence[str]
) -> list[Difference]:
    """For each output, the worst of the trials. The files on disk are what is compiled."""
    errors = [0.0] * len(export.outputs)
    with export.stages.timing("run flowrt"):
        references = [_reference(session, trial, first=trial is feeds[0]) for trial in feeds]
    with tempfile.TemporaryDirectory(prefix="flowrt-c-") as folder:
        with export.stages.timing("compile"):
            bench = Bench(export, Path(folder), [compiler[0], *STRICT_FLAGS, "-O2", *compiler[1:]])
        for trial, reference in zip(feeds, references, strict=True):
            if reference is not None:
                with export.stages.timing("run C"):
                    results = bench.run(trial)
                errors = list(map(max, errors, map(largest_error, results, reference)))
    return [Difference(port.name, e) for port, e in zip(export.outputs, errors, strict=True)]


def _reference(session: InferenceSession, feeds: Feeds, first: bool) -> list[Value] | None:
    """None if the model cannot do without its optional inputs."""
    try:
        return session.run(None, {name: x for name, x in feeds.items() if x is not None})
    except FlowrtError:
        if first:
            raise
        return None
