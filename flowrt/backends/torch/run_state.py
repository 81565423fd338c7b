"""What the steps of one run share: small uploads, derived tensors and range checks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from flowrt.backends.torch.checks import Check, PendingChecks
from flowrt.backends.torch.tensors import spec_of, upload
from flowrt.graph import Node
from flowrt_kernels.dtypes import Array

_Made = TypeVar("_Made")

Uploads = dict[Hashable, Tensor]


@dataclass
class Constants:
    """A program's constant tensors, by `id`. The program keeps them alive."""

    arrays: dict[int, Array | None] = field(default_factory=dict)
    """The elements of each, or None if it is large."""
    derived: dict[Hashable, Any] = field(default_factory=dict)


class RunState:
    node: Node
    inputs: Sequence[Any]
    """The node that is running, and its inputs."""

    def __init__(self, device: torch.device, constants: Constants, uploads: Uploads) -> None:
        self.device = device
        self._constants = constants
        self._uploads = uploads
        self._uploaded: dict[int, Array] = {}
        self._shared: dict[Hashable, Any] = {}
        self._checks: list[Check] = []
        self._extremes: list[Tensor] = []

    def upload(self, array: Array) -> Tensor:
        """A CUDA graph cannot hold a copy from the host, so it is given an earlier run's."""
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._uploads:
            self._uploads[key] = upload(array, self.device)
        self._uploaded[id(self._uploads[key])] = array
        return self._uploads[key]

    def known(self, tensor: Tensor) -> Array | None:
        """The elements of a small constant or an upload."""
        return self._uploaded.get(id(tensor), self._constants.arrays.get(id(tensor)))

    def shared(self, make: Callable[..., _Made], *sources: Any) -> _Made:
        """`make(*sources, run)`, once for all the steps of this run that ask for it."""
        return _once(self._shared, make, sources, self)

    def derived(self, make: Callable[..., _Made], *sources: Any) -> _Made:
        """`make(*sources)`. It is kept for later runs if all its tensors are constants.

        Any array among the sources must be a constant.
        """
        tensors = (source for source in sources if isinstance(source, Tensor))
        if all(id(tensor) in self._constants.arrays for tensor in tensors):
            return _once(self._constants.derived, make, sources)
        return make(*sources)

    def expect(
        self, numbers: Tensor, low: int, high: int, error: Callable[[int], Exception]
    ) -> None:
        """Fail the run if an integer is out of this range. Later steps still run."""
        if not numbers.numel():
            return
        if (known := self.known(numbers)) is not None:
            for number in (int(known.min()), int(known.max())):
                if not low <= number <= high:
                    raise error(number)
            return
        self._checks.append(Check(self.node, self.described_inputs(), low, high, error))
        self._extremes += torch.aminmax(numbers.long())

    def described_inputs(self) -> list[str]:
        return ["nothing" if value is None else repr(spec_of(value)) for value in self.inputs]

    def pending_checks(self) -> PendingChecks | None:
        if not self._checks:
            return None
        return PendingChecks(self._checks, torch.stack(self._extremes).view(-1, 2))


def _once(
    kept: dict[Hashable, Any], make: Callable[..., _Made], sources: Sequence[Any], *more: Any
) -> _Made:
    key = make, *(id(source) if hasattr(source, "shape") else source for source in sources)
    if key not in kept:
        kept[key] = make(*sources, *more), sources  # Holding the sources keeps their ids unique.
    made: _Made = kept[key][0]
    return made
