"""A lower bound on a block's cycles, from its tensors' shapes and its number of cores alone."""

import math
from collections.abc import Iterator

from flowrt.backends.wse.checker.tiles import Data, cells_per_core, tile

# What passes between a core and its router in one cycle.
_BYTES_A_CYCLE = 4


def cycle_faults(block: Data, fabric: Data) -> Iterator[str]:
    """`block` has a `kernel`, its `cycles` for one sample, and the tiles of `tile_faults`.

    The bound holds however well a core overlaps its arithmetic with its input and output.
    """
    each = _multiply_adds_per_core(block)
    arriving = sum(cells_per_core(x) for x in block["operands"] if not x.get("resident"))
    wavelets = block["cell_bytes"] / _BYTES_A_CYCLE
    least, why = max(
        (fabric["setup_cycles"], "starting one instruction"),
        (each * fabric["multiply_add_cycles"], f"{each:,.0f} multiply-adds on a core"),
        (arriving * wavelets, "taking its operands in"),
        (cells_per_core(block["result"]) * wavelets, "sending its result"),
    )
    if not block["cycles"] >= math.floor(least):
        yield f"claims {block['cycles']:,} cycles, but needs {math.floor(least):,} for {why}"


def _multiply_adds_per_core(block: Data) -> float:
    operands, result = [x["lengths"] for x in block["operands"]], block["result"]["lengths"]
    match block["kernel"]:
        case "MatMul":
            total = math.prod(result) * operands[0][-1]
        case "Conv":
            total = math.prod(result) * math.prod(operands[1][1:])
        case "ConvTranspose":
            # Cropping may leave inputs unread, so only those that a core holds are counted.
            images, _, *positions = tile(block["operands"][0])
            return images * math.prod(positions) * cells_per_core(block["operands"][1])
        case "Attention" | "CachedAttention" as kernel:
            keys_and_values = operands[1 : 3 if kernel == "Attention" else 5]
            total = math.prod(result[:3]) * sum(math.prod(x[2:]) for x in keys_and_values)
        case _:
            return 0
    cores: int = max(block["width"] * block["height"], 1)
    return float(total / cores)
