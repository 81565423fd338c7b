"""How a value depends on the batch, when the batch is split into shards."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from flowrt_kernels.sizes import Dim


@dataclass(frozen=True)
class Unbatched:
    """The value is the same in every shard as in the whole batch."""


@dataclass(frozen=True)
class Batched:
    """Each shard holds its own rows of the value, along `axis`.

    A reshape may have merged other axes into that one. It then unflattens to [outer, batch, rest].
    """

    axis: int
    outer: Dim = 1
    numbers: Literal["all", "first column"] | None = None
    """Which elements hold their row's index. Each shard counts from 0, so they may only index."""


@dataclass(frozen=True)
class Sizes:
    """A shape, or another small tensor of sizes, whose `elements` depend on the batch size."""

    elements: frozenset[int]


BatchInfo: TypeAlias = Unbatched | Batched | Sizes

UNBATCHED = Unbatched()


class NotSeparateError(Exception):
    """The proof failed. The message is the rest of a sentence whose subject is a node."""
