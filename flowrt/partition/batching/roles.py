"""What a value can be to a batch that is split into parts."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from flowrt_kernels.sizes import Dim


@dataclass(frozen=True)
class Shared:
    """The same in every part as in the whole."""


@dataclass(frozen=True)
class Batched:
    """Each part holds its own rows of the whole.

    The axis may have others merged into it. It then reads as [outer, batch, the rest].
    """

    axis: int
    outer: Dim = 1
    numbers: Literal["all", "first column"] | None = None
    """Which elements hold their row's number. Each part counts from 0, so they can only index."""


@dataclass(frozen=True)
class Measured:
    """A small tensor of known sizes, in which these elements depend on the batch size."""

    elements: frozenset[int]


Role: TypeAlias = Shared | Batched | Measured

SHARED = Shared()


class NotSeparateError(Exception):
    """Ends a proof. The message says why, as the rest of a sentence about a node."""
