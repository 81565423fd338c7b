"""Recomputes a block's memory use and coverage from its tiling, to check what it declares."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

Data = Mapping[str, Any]


def tile_faults(block: Data) -> Iterator[str]:
    """`split` gives the parts along each named dimension, and `cell_bytes` the size of a number.

    Each of `operands`, and the `result`, has the `lengths` of its axes and a list of `cuts`. A cut
    gives every part of its `dim` a `tile` and a `halo` of an `axis`, after `lead` cells of padding.
    A `resident` operand is held once for each of the block's `turns`.
    """
    needed, given = math.prod(block["split"].values()), block["width"] * block["height"]
    if needed > given:
        yield f"is split over {needed:,} cores, but has {given:,}"
    held = block["cell_bytes"] * sum(
        cells_per_core(tensor) * (block.get("turns", 1) if tensor.get("resident") else 1)
        for tensor in [*block["operands"], block["result"]]
    )
    if held > block["memory"]:
        yield f"declares {block['memory']:,} bytes a core, but its tiles take {held:,}"
    yield from _gaps(block["result"], block["split"])


def tile(tensor: Data) -> list[int]:
    """The shape of what one core holds."""
    innermost = {cut["axis"]: cut["tile"] + cut["halo"] for cut in tensor["cuts"]}
    return [innermost.get(axis, whole) for axis, whole in enumerate(tensor["lengths"])]


def cells_per_core(tensor: Data) -> int:
    return math.prod(tile(tensor))


def _gaps(result: Data, split: Mapping[str, int]) -> Iterator[str]:
    """Only a result must be covered: a strided window may never read an operand's last cells."""
    lengths = list(result["lengths"])
    for cut in result["cuts"]:
        axis = cut["axis"]
        missing = lengths[axis] + cut["lead"] - split[cut["dim"]] * cut["tile"]
        if missing > 0:
            yield f"has no core for {missing:,} of {lengths[axis]:,} results along {cut['dim']}"
        lengths[axis] = cut["tile"]
