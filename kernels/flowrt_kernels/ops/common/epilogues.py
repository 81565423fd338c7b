"""Activations by name, as fused operators give them: an operator and its parameters, in order."""

from collections.abc import Sequence
from typing import Any

from flowrt_kernels.dtypes import Array
from flowrt_kernels.registry import all_operators, find_operator


def parameter_names(activation: str) -> tuple[str, ...] | None:
    """None if no operator of this name can be an epilogue."""
    operator = find_operator(activation)
    return operator.epilogue if operator else None


def activate(x: Array, activation: str, params: Sequence[Any]) -> Array:
    """The empty name leaves `x` as it is."""
    if not activation:
        return x
    names = parameter_names(activation)
    if names is None:
        known = sorted({name for _, name in all_operators() if parameter_names(name) is not None})
        raise ValueError(f"activation must be one of {', '.join(known)}, got {activation!r}")
    if len(params) < len(names) or None in params:
        raise ValueError(f"the activation {activation} needs its {' and '.join(names)}")
    # The oldest version takes every parameter as an attribute. Clip's later became inputs.
    versions = all_operators()["", activation]
    y: Array = versions[min(versions)].kernel(x, **dict(zip(names, params, strict=False)))
    return y
