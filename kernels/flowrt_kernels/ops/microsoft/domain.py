"""What the `com.microsoft` operators have in common."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from flowrt_kernels.registry import Call, op, require_operator
from flowrt_kernels.specs import Spec

microsoft_op = partial(op, domain="com.microsoft")


def refuse(**variants: object) -> None:
    """Raise for each unsupported input or attribute that is set: not None, false or zero."""
    used = [
        name
        for name, value in variants.items()
        if value is not None and not (isinstance(value, int) and not value)
    ]
    if used:
        raise ValueError(
            f"flowrt does not implement this operator with {' or '.join(used)}; "
            "export the model without it"
        )


def infer_as(name: str, inputs: Sequence[Spec | None], **attributes: Any) -> Spec:
    """The first output of the standard operator `name`, by its own shape rule."""
    standard = require_operator(name)
    inferred = standard.infer(Call(inputs, {**standard.defaults, **attributes}, 1))
    return inferred if isinstance(inferred, Spec) else inferred[0]
