"""What ran when, collected inside the tasks of one run."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from flowrt.device.backend import Specs
from flowrt.graph import Node


class StepEvent(NamedTuple):
    node: Node
    start_ns: int
    end_ns: int
    inputs: Specs
    outputs: Specs


@dataclass
class TaskEvent:
    """One partition or transfer, and the recorder of its steps."""

    name: str
    device: str
    start_ns: int
    end_ns: int = 0
    thread: int = field(default_factory=threading.get_native_id)
    steps: list[StepEvent] = field(default_factory=list)
    worker: str = ""
    """The cluster worker that ran it. Its times are already on the caller's clock."""
    shard: int = 0

    def step(self, node: Node, start_ns: int, end_ns: int, inputs: Specs, outputs: Specs) -> None:
        self.steps.append(StepEvent(node, start_ns, end_ns, inputs, outputs))


@dataclass
class Timeline:
    start_ns: int
    end_ns: int = 0
    thread: int = field(default_factory=threading.get_native_id)
    tasks: list[TaskEvent] = field(default_factory=list)
