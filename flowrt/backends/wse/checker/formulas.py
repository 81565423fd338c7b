"""The contest's formulas, in exact arithmetic and in the notation of its problem statement."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

# For each kernel: the .kgraph fields that open its arguments, and how many convolutions it has.
SIGNATURES = {"conv": ("HWCKRSTU", 1), "dblock": ("hwf", 3), "cblock": ("hwf", 4)}


class Metrics(NamedTuple):
    """`entry` and `exit` are the (h, w, c) of the first and the last convolution."""

    height: int
    width: int
    time: Fraction
    memory: Fraction
    entry: tuple[int, int, int]
    exit: tuple[int, int, int]


def metrics(op: str, arguments: Sequence[int]) -> Metrics:
    fields, count = SIGNATURES[op]
    sizes = [Fraction(size) for size in arguments[: len(fields)]]
    h, w, *rest = arguments[len(fields) :]
    parts = [
        _conv(conv, h, w, c, k)
        for conv, c, k in zip(_convolutions(op, sizes), rest[:count], rest[count:], strict=True)
    ]
    return Metrics(
        max(part.height for part in parts),
        sum(part.width for part in parts),
        max(part.time for part in parts),
        max(part.memory for part in parts),
        parts[0].entry,
        parts[-1].exit,
    )


def _convolutions(op: str, sizes: list[Fraction]) -> list[list[Fraction]]:
    """Each is H, W, C, K, R, S, T, U."""
    if op == "conv":
        return [sizes]
    H, W, F = sizes
    rows: list[list[Fraction | int]]
    if op == "dblock":
        rows = [
            [H, W, F, F / 4, 1, 1, 1, 1],
            [H, W, F / 4, F / 4, 3, 3, 1, 1],
            [H, W, F / 4, F, 1, 1, 1, 1],
        ]
    else:
        rows = [
            [H, W, F / 2, F / 4, 1, 1, 1, 1],
            [H, W, F / 4, F / 4, 3, 3, 2, 2],
            [H / 2, W / 2, F / 4, F, 1, 1, 1, 1],
            [H, W, F / 2, F, 1, 1, 2, 2],
        ]
    return [[Fraction(size) for size in row] for row in rows]


def _conv(sizes: list[Fraction], h: int, w: int, c: int, k: int) -> Metrics:
    H, W, C, K, R, S, T, U = sizes
    time = ceil(H / h) * ceil(W / w) * ceil(C / c) * ceil(K / k) * R * S / (T * U)
    memory = (C / c) * (K / k) * R * S + ((W + S - 1) / w) * ((H + R - 1) / h) * (K / k)
    return Metrics(h * w * (c + 1), 3 * k, time, memory, (h, w, c), (h, w, c))
