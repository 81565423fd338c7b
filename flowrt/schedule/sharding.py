"""Whether a run is split along its batch, and why. How to split the feeds and join the results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from flowrt.partition.batching.proof import Interaction, SeparateRows
from flowrt_kernels.specs import Value

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Sharding:
    count: int
    reason: str


def choose_sharding(
    rows: SeparateRows | Interaction, shapes: Shapes, asked: int, advise: Callable[[int], Sharding]
) -> Sharding:
    """`asked` is `options.shards`. If it is 0, `advise` decides, given the batch's length."""
    if asked == 1:
        return Sharding(1, "options.shards is 1")
    if isinstance(rows, Interaction):
        return Sharding(1, f"the rows are not proven separate: {rows.reason}")
    lengths = {shapes[name][axis] for name, axis in rows.inputs.items() if name in shapes}
    if len(lengths) != 1 or any(0 in shape for shape in shapes.values()):
        return Sharding(1, "the inputs are empty or differ in length")
    [length] = lengths
    if length == 1:
        return Sharding(1, "the batch has one row")
    if asked:
        return Sharding(min(asked, length), f"the rows are separate, and options.shards is {asked}")
    return advise(length)


def shapes_of(feeds: Mapping[str, Value]) -> Shapes:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}


def count_elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def split_feeds(
    rows: SeparateRows, feeds: Mapping[str, Value], count: int
) -> list[dict[str, Value]]:
    """Views of consecutive rows, in `count` parts that differ in length by at most one."""
    axes = {name: axis for name, axis in rows.inputs.items() if feeds[name] is not None}
    [length] = {feeds[name].shape[axis] for name, axis in axes.items()}
    shards = []
    for start, stop in pairwise(length * index // count for index in range(count + 1)):
        shard = dict(feeds)
        for name, axis in axes.items():
            shard[name] = feeds[name][(*[slice(None)] * axis, slice(start, stop))]
        shards.append(shard)
    return shards


def join_results(axes: Sequence[int], parts: Sequence[Sequence[Value]]) -> list[Value]:
    """Each part holds every output, for some of the rows. A sequence has an item for each row."""
    return [
        list(chain(*pieces)) if isinstance(pieces[0], list) else np.concatenate(pieces, axis)
        for axis, pieces in zip(axes, zip(*parts, strict=True), strict=True)
    ]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:,.0f} ms"
