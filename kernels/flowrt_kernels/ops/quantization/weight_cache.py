"""Decode quantized weights once if they are constant, and otherwise on every call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Protocol, TypeVar

from flowrt_kernels.dtypes import Array

_Decoded = TypeVar("_Decoded")
_Function = Callable[..., Any]


class Once(Protocol):
    """Returns `decode()`, cached if possible. It must depend on the weight inputs alone."""

    def __call__(self, decode: Callable[[], _Decoded], /) -> _Decoded: ...


def weights_at(*positions: int) -> Callable[[_Function], _Function]:
    """Make a `prepared=True` factory of a kernel that takes a `Once` before its inputs.

    `positions` are the inputs that the decoded weights depend on.
    """

    def decorate(kernel: _Function) -> _Function:
        def prepare(*constants: Array | None, **attributes: Any) -> _Function:
            # A weight that is not constant is either omitted or computed, which only a call shows.
            not_constant = [at for at in positions if at < len(constants) and constants[at] is None]
            kept: list[Any] = []

            def keep(decode: Callable[[], Any]) -> Any:
                if not kept:
                    kept[:] = [decode()]
                return kept[0]

            def run(*inputs: Array | None) -> Any:
                varies = any(inputs[at] is not None for at in not_constant)
                return kernel(_every_time if varies else keep, *inputs, **attributes)

            return run

        signature = inspect.signature(kernel)
        schema = signature.replace(parameters=list(signature.parameters.values())[1:])
        prepare.__dict__["__signature__"] = schema
        return update_wrapper(prepare, kernel)

    return decorate


def _every_time(decode: Callable[[], _Decoded]) -> _Decoded:
    return decode()
