"""Lays blocks out on a grid of cores, for ONNX models and the ISPD 2020 contest alike.

docs/development/wafer-contest.md describes the method.
"""

from flowrt.backends.wse.placer.catalogue import Catalogue
from flowrt.backends.wse.placer.problem import (
    Block,
    DoesNotFit,
    Objective,
    Shape,
    Solution,
    Spot,
    Wire,
)
from flowrt.backends.wse.placer.search import least_cycles, longest_prefix, place

__all__ = [
    "Block",
    "Catalogue",
    "DoesNotFit",
    "Objective",
    "Shape",
    "Solution",
    "Spot",
    "Wire",
    "least_cycles",
    "longest_prefix",
    "place",
]
