"""What Loop and Scan share: state carried between iterations, and outputs stacked across them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.control.alternatives import covers, either, element_of, type_only
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, Value, describe

# State shapes are inferred by iterating to a fixed point, which is exponential in nested loops. So
# only outer loops iterate, and the others are inferred once, from their state's type alone.
_ATTEMPTS = 3
_ATTEMPTED_DEPTH = 3
_depth = ContextVar("loop depth", default=0)

Step = Callable[[Sequence[Spec]], Sequence[Spec]]


def infer_iterations(step: Step, initial: Sequence[Spec]) -> tuple[list[Spec], Sequence[Spec]]:
    """The final state and one iteration's other outputs, after any number of iterations.

    `step` gives the next state followed by the other outputs. Its last call holds for them all.
    """
    token = _depth.set(_depth.get() + 1)
    try:
        state, outputs = _fixed_point(step, [replace(spec, content=None) for spec in initial])
    finally:
        _depth.reset(token)
    # A body may take an optional and give its content, and the node's output is typed as that.
    final = [
        either(element_of(old) if old.kind == "optional" != new.kind else old, new)
        for old, new in zip(state, outputs, strict=False)
    ]
    return final, outputs[len(state) :]


def _fixed_point(step: Step, state: list[Spec]) -> tuple[list[Spec], Sequence[Spec]]:
    for _ in range(_ATTEMPTS if _depth.get() <= _ATTEMPTED_DEPTH else 0):
        outputs = step(state)
        if all(map(covers, state, outputs)):
            return state, outputs
        state = list(map(either, state, outputs))
    state = list(map(type_only, state))
    return state, step(state)


def require_outputs(given: int, node_outputs: int, states: int, conditions: int = 0) -> None:
    needed = max(node_outputs, states) + conditions
    if given < needed:
        raise ValueError(f"its body must have {needed} outputs, got {given}")


def stacked_spec(element: Spec, count: Dim, axis: int = 0) -> Spec:
    """The spec of what `stack` gives."""
    if element.shape is None:
        return Spec(element.dtype)
    dims = list(element.shape)
    if sizes.least(count) < 1:
        dims = [dim if isinstance(dim, int) else sizes.unknown() for dim in dims]
    dims.insert(normalize_axis(axis, len(dims) + 1), count)
    return Spec(element.dtype, tuple(dims))


def stack(values: Sequence[Value], element: Spec, axis: int = 0) -> Array:
    """Stack the iterations' values. With no iterations, sizes that are not static are 0."""
    if not values:
        dims = [dim if isinstance(dim, int) else 0 for dim in element.shape or ()]
        dims.insert(0 if element.shape is None else normalize_axis(axis, len(dims) + 1), 0)
        return np.empty(dims, FLOAT32 if element.dtype is None else element.dtype)
    first = values[0]
    for iteration, value in enumerate(values):
        if not isinstance(value, np.ndarray) or value.shape != first.shape:
            raise ValueError(
                "a scan output must be a tensor of one shape, "
                f"got {describe(first)} at first and {describe(value)} in iteration {iteration}"
            )
    return np.stack(values, axis, casting="no")
