"""If and Loop: operators that decide at run time whether, and how often, a subgraph runs."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common.operands import scalar
from flowrt_kernels.ops.control.alternatives import either
from flowrt_kernels.ops.control.iteration import (
    infer_iterations,
    require_outputs,
    stack,
    stacked_spec,
)
from flowrt_kernels.registry import Body, Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, Value


def _infer_if(call: Call) -> Sequence[Spec]:
    then: Sequence[Spec] = call.attributes["then_branch"]()
    otherwise: Sequence[Spec] = call.attributes["else_branch"]()
    if not len(then) == len(otherwise) == call.output_count:
        raise ValueError(
            f"each branch must have {call.output_count} outputs, "
            f"got {len(then)} and {len(otherwise)}"
        )
    condition = call[0].constant
    if condition is not None:
        return then if scalar(condition, "the condition") else otherwise
    return list(map(either, then, otherwise))


@op("If", infer=_infer_if)
def if_(condition: Array, /, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple(then_branch() if scalar(condition, "the condition") else else_branch())


def _infer_loop(call: Call) -> list[Spec]:
    initial = [call[index] for index in range(2, len(call.inputs))]
    continues = Spec()

    def step(state: Sequence[Spec]) -> Sequence[Spec]:
        nonlocal continues
        outputs: list[Spec] = call.attributes["body"](
            Spec(INT64, ()), Spec.of(np.array(True)), *state
        )
        require_outputs(len(outputs), call.output_count, len(state), conditions=1)
        continues = outputs[0]
        return outputs[1:]

    final, scanned = infer_iterations(step, initial)
    trips = _trip_count(call.optional(0), call.optional(1), continues)
    return final + [stacked_spec(spec, trips) for spec in scanned]


def _trip_count(limit: Spec | None, condition: Spec | None, continues: Spec) -> Dim:
    never_stops = condition is None or condition.dims == continues.dims == (True,)
    if limit is not None and limit.dims and never_stops:
        return sizes.maximum(limit.dims[0], 0)
    return sizes.unknown()


@op("Loop", infer=_infer_loop)
def loop(
    limit: Array | None = None, condition: Array | None = None, /, *initial: Value, body: Body
) -> tuple[Value, ...]:
    """With a trip count and no condition, the body's condition is ignored, as ONNX specifies.

    With neither, that would never end, so the body's condition decides.
    """
    conditional = condition is not None or limit is None
    running = condition is None or scalar(condition, "the condition")
    state: Sequence[Value] = initial
    rows = []
    for iteration in count() if limit is None else range(scalar(limit, "the trip count")):
        if not running:
            break
        outputs = body(np.array(iteration, INT64), np.array(True), *state)
        running = not conditional or scalar(outputs[0], "the body's condition")
        state, row = outputs[1 : 1 + len(state)], outputs[1 + len(state) :]
        if row:
            rows.append(row)
    scanned = enumerate(body.output_specs[1 + len(state) :])
    return *state, *(stack([row[index] for row in rows], spec) for index, spec in scanned)
