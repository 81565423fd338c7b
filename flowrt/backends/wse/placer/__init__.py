"""Lays blocks out on a grid of cores, for ONNX models and the ISPD 2020 contest alike.

docs/development/wafer-contest.md describes the method.
"""

from flowrt.backends.wse.placer.interface import (
    Block,
    DoesNotFit,
    Objective,
    PlacedBlock,
    Shape,
    Wire,
)
from flowrt.backends.wse.placer.search import least_cycles, longest_prefix, place

__all__ = [
    "Block",
    "DoesNotFit",
    "Objective",
    "PlacedBlock",
    "Shape",
    "Wire",
    "least_cycles",
    "longest_prefix",
    "place",
]
