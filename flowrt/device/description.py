"""What a program says of itself, so that the scheduler, plans and traces need not look inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flowrt.device.backend import Partition
from flowrt.graph import Graph, Node

VECTOR, NUMPY = "vector", "numpy"


@dataclass(frozen=True, slots=True)
class StepDescription:
    node: Node
    """The node that the program gives the recorder for this step."""
    stands_for: Sequence[Node]
    """The partition's nodes whose work it does: several, if they were fused."""
    kernel: str
    """What runs it. On the CPU, "vector" or "numpy"."""
    reason: str = ""
    """Why it has a slow kernel, if it has."""
    bodies: Sequence[tuple[Graph, Sequence["StepDescription"]]] = ()
    """The node's subgraphs as they were compiled, each with its steps."""
    arithmetic: float = 1.0
    """The share of the node's counted arithmetic that its method does, as Winograd's does less."""


@runtime_checkable
class DescribedProgram(Protocol):
    def describe_steps(self) -> Sequence[StepDescription]:
        """Its steps, in the order in which they run."""


@runtime_checkable
class PredictingBackend(Protocol):
    def predict_steps(self, partition: Partition) -> Sequence[StepDescription]:
        """The steps that `compile` would give. A cluster's client asks this, and never compiles."""
