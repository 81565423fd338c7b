"""The types that a custom operator's shape rule and a back end are written against."""

from flowrt.device.backend import (
    Backend,
    Partition,
    Program,
    Recorder,
    RemoteBackend,
    RunContext,
)
from flowrt.device.description import StepDescription
from flowrt.device.settings import Settings
from flowrt.device.simulated import Floorplan, SimulatedBackend, Span
from flowrt.device.work import node_work
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import WeightStore
from flowrt_kernels.registry import BatchAxis, Call, find_operator
from flowrt_kernels.specs import Spec

Lane = BatchAxis
"""The earlier name of `BatchAxis`."""

__all__ = [
    "Backend",
    "BatchAxis",
    "Call",
    "Floorplan",
    "Graph",
    "Lane",
    "Node",
    "Partition",
    "Program",
    "Recorder",
    "RemoteBackend",
    "RunContext",
    "Settings",
    "SimulatedBackend",
    "Span",
    "Spec",
    "StepDescription",
    "Weight",
    "WeightStore",
    "find_operator",
    "node_work",
]
