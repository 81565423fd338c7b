"""One step of the optimizers in `ai.onnx.preview.training`.

After the rate and the step number, the inputs are all the tensors, then all their gradients, then
all of each kind of state. The outputs are the same without the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.elementwise import common_type, type_of
from flowrt_kernels.ops.common.operands import Item, require_choice, scalar
from flowrt_kernels.ops.common.precision import narrow
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes
from flowrt_kernels.registry import Call, Infer, op
from flowrt_kernels.specs import Spec

_DOMAIN = "ai.onnx.preview.training"


def _update_each(
    tensors: Sequence[Item], states: int, update: Callable[..., Sequence[Item]]
) -> tuple[Item, ...]:
    """Call `update(tensor, gradient, *state)` for each tensor, and order the results."""
    count, spare = divmod(len(tensors), 2 + states)
    if spare or not count:
        raise ValueError(f"each tensor needs {2 + states} inputs, got {len(tensors)} in all")
    updated = [update(*tensors[index::count]) for index in range(count)]
    return tuple(result for kind in zip(*updated, strict=True) for result in kind)


def _step(
    tensors: Sequence[Array], states: int, update: Callable[..., Sequence[Any]]
) -> tuple[Array, ...]:
    def typed(*group: Array) -> list[Array]:
        common_type(*(x.dtype for x in group))
        return [narrow(result, group[0].dtype) for result in update(*group)]

    return _update_each(tensors, states, typed)


def _rule(states: int) -> Infer:
    def update(x: Spec, gradient: Spec, *state: Spec) -> list[Spec]:
        dtype = type_of(x, gradient, *state)
        shapes = [broadcast_shapes(x.shape, gradient.shape, spec.shape) for spec in state]
        return [Spec(dtype, shape) for shape in (broadcast_shapes(*shapes), *shapes)]

    def infer(call: Call) -> Sequence[Spec]:
        return _update_each([call[i] for i in range(2, len(call.inputs))], states, update)

    return infer


@op("Adagrad", domain=_DOMAIN, infer=_rule(states=1))
def adagrad(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed = scalar(rate, "R") / (1 + scalar(step, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient**2
        return x - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _step(tensors, 1, update)


@op("Adam", domain=_DOMAIN, infer=_rule(states=2))
def adam(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    unbiased, steps = scalar(rate, "R"), scalar(step, "T")
    if steps > 0:
        unbiased *= np.sqrt(1 - beta**steps) / (1 - alpha**steps)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient**2
        moved = x - unbiased * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _step(tensors, 2, update)


@op("Momentum", domain=_DOMAIN, infer=_rule(states=1))
def momentum(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    require_choice("mode", mode, ("standard", "nesterov"))
    share = beta if scalar(step, "T") > 0 else 1

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Any, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + share * gradient
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - scalar(rate, "R") * direction, velocity

    return _step(tensors, 1, update)
