"""`Pipeline.map_dataset`: both steps and the model, as the function of a data-set job."""

from __future__ import annotations

import copy
import inspect
import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowrt.api.datasets import SessionExecutor, estimated_seconds
from flowrt.api.engine import Engine
from flowrt.api.serialized_model import SerializedModel
from flowrt.api.session import InferenceSession
from flowrt.datasets import mapping
from flowrt.datasets.common import Summary
from flowrt.datasets.computation import Computation, Function, Outputs, PythonValues
from flowrt.errors import Fail, InvalidArgument
from flowrt.pipelines.base import Pipeline, truncation_notice
from flowrt.pipelines.batching import TRUNCATED
from flowrt.pipelines.columns import BadRow, as_columns
from flowrt.pipelines.identity import pipeline_identity
from flowrt.pipelines.images import SUFFIXES
from flowrt.schedule.runner import Runner
from flowrt.schedule.tasks import Run
from flowrt_kernels.specs import Spec

# The size of a row is not known before it is prepared. These only size a job's parts.
_ASSUMED_TOKENS, _ASSUMED_IMAGE = 64, (3, 224, 224)
# A batch is the least that a worker takes, and a crash loses it. Long texts take a second each.
_MOST_BATCH_ROWS = 512


def map_dataset(
    pipeline: Pipeline, source: Any, output: str | os.PathLike[str] | None, options: dict[str, Any]
) -> Any:
    pipeline = copy.copy(pipeline)
    only = options.pop("output_names", None)
    job_keywords = inspect.signature(mapping.map_dataset).parameters
    given = {name: options.pop(name) for name in options.keys() - job_keywords}
    pipeline.settings = pipeline._call_settings(given)
    if pipeline.example() is not None:
        pipeline.warm_up()  # A bad setting must fail the job, and not each of its rows.
    outputs = _outputs(pipeline)
    if unknown := [name for name in only or () if name not in outputs]:
        raise InvalidArgument(f"the pipeline gives {', '.join(outputs)}, and no {unknown[0]!r}")
    outputs = list(dict.fromkeys(only or outputs))
    executor = SessionExecutor(pipeline.session, _Binder(pipeline, outputs))
    has_own_loop = type(pipeline).compute is not Pipeline.compute
    computation = Computation(
        inputs=_inputs(pipeline),
        outputs=outputs,
        identity=partial(pipeline_identity, pipeline),
        seconds=(lambda _: None) if has_own_loop else partial(_seconds, executor.engine),
        rows_are_separate=has_own_loop or pipeline._merge_refusal is None,
        batch_size=min(pipeline.rows_at_once, _MOST_BATCH_ROWS),
        prepares_rows=True,
    )
    result = mapping.map_dataset(computation, executor, source, output, **options)
    if isinstance(result, Summary) and (truncated := result.counts.get("truncated")):
        pipeline._warn("%s", truncation_notice(truncated, result.rows))
    return result


def _inputs(pipeline: Pipeline) -> dict[str, Spec]:
    """Columns that go straight to the model are read as its tensors, and others as they are."""
    names, *others = pipeline._column_choices()
    specs = pipeline.session._engine.model.inputs
    return {
        name: specs.get(name)
        or PythonValues(
            aliases=tuple(choice[place] for choice in others if len(choice) == len(names)),
            suffixes=SUFFIXES if name == "image" else (),
            lists=pipeline._list_columns,
        )
        for place, name in enumerate(names)
    }


def _outputs(pipeline: Pipeline) -> list[str]:
    if pipeline.gives:
        return list(pipeline.gives)
    if type(pipeline).postprocess is not Pipeline.postprocess:
        raise InvalidArgument(
            f"{type(pipeline).__name__} must name the columns that its postprocess returns, "
            'as in `gives = ["score"]`'
        )
    return list(pipeline.output_names or pipeline.session._engine.model.outputs)


def _seconds(engine: Engine, rows: int) -> float | None:
    values = 0
    for shape in filter(None, (spec.shape for spec in engine.model.inputs.values())):
        assumed = _ASSUMED_IMAGE if len(shape) == 4 else (_ASSUMED_TOKENS,) * (len(shape) - 1)
        sizes = zip(shape[1:], assumed, strict=True)
        values += math.prod(size if isinstance(size, int) else other for size, other in sizes)
    return estimated_seconds(engine, rows * values)


class _Binder:
    """Holds the pipeline without its weights, and gives each task a copy on the task's engine."""

    def __init__(self, pipeline: Pipeline, outputs: Sequence[str]) -> None:
        self._pipeline, self._outputs = copy.copy(pipeline), outputs
        self._session = vars(self._pipeline).pop("session").__getstate__() | {"_serialized": None}
        self._session["_sess_options"].scheduler = "threads"

    def __call__(self, engine: Engine, runner: Runner, run: Run) -> Function:
        session = InferenceSession.__new__(InferenceSession)
        session.__setstate__(self._session | {"_serialized": SerializedModel(engine)})
        session._runner, session._plain_run = runner, run
        pipeline = copy.copy(self._pipeline)
        pipeline.session = session
        return partial(_apply, pipeline, self._outputs)


def _apply(pipeline: Pipeline, outputs: Sequence[str], arrays: Mapping[str, Any]) -> Outputs:
    columns = as_columns(arrays, [list(arrays)])
    try:
        result = dict(pipeline.compute(columns, **pipeline.settings))
    except BadRow as error:  # The job finds the row itself, and names it by its file.
        raise InvalidArgument(str(error)) from error.__cause__
    counts = {"truncated": result.pop(TRUNCATED, 0)}
    if set(result) != set(_outputs(pipeline)):
        raise Fail(
            f"{type(pipeline).__name__} returned the columns {list(result)}, "
            f"and its `gives` is {_outputs(pipeline)}"
        )
    return Outputs({name: _storable(result[name]) for name in outputs}, counts=counts)


def _storable(column: Any) -> Any:
    """Tables take texts, and numbers of one shape. Anything else is stored as JSON."""
    if isinstance(column, np.ndarray) or all(isinstance(row, str) for row in column):
        return column
    try:
        if (array := np.array(column)).dtype != object:
            return array
    except ValueError:
        pass
    return [json.dumps(row, ensure_ascii=False, default=lambda v: v.tolist()) for row in column]
