"""What ran when, collected inside the tasks of one run."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from flowrt.device.backend import Specs
from flowrt.device.work import Work, work
from flowrt.graph import Node


class StepEvent(NamedTuple):
    node: Node
    start_ns: int
    end_ns: int
    inputs: Specs
    outputs: Specs
    parent: str = ""
    """The name of the node, such as an If, in whose subgraph it ran."""
    calls: int = 1
    """A loop's calls make one event, as long as all of them, with the specs of the first."""
    work: Work | None = None
    """Of all the calls, if there were several."""


@dataclass
class TaskEvent:
    """One partition or transfer, and the recorder of its steps."""

    name: str
    device: str
    start_ns: int
    end_ns: int = 0
    thread: int = field(default_factory=threading.get_native_id)
    steps: list[StepEvent] = field(default_factory=list)
    """A subgraph's steps come before that of their parent."""
    worker: str = ""
    """The cluster worker that ran it. Its times are already on the caller's clock."""
    shard: int = 0
    threads: int = 1
    """How many threads it was allowed."""
    _places: dict[Node, int] = field(default_factory=dict, init=False, repr=False)
    _works: dict[Hashable, Work] = field(default_factory=dict, init=False, repr=False)

    def step(self, node: Node, start_ns: int, end_ns: int, inputs: Specs, outputs: Specs) -> None:
        if node.subgraphs:
            self._adopt(node, start_ns)
        event = StepEvent(node, start_ns, end_ns, inputs, outputs)
        place = self._places.setdefault(node, len(self.steps))
        if place == len(self.steps):
            self.steps.append(event)
            return
        earlier = self.steps[place]
        self.steps[place] = earlier._replace(
            end_ns=earlier.end_ns + end_ns - start_ns,
            calls=earlier.calls + 1,
            work=self._work(earlier) + self._work(event),
        )

    def _adopt(self, parent: Node, start_ns: int) -> None:
        """The steps that began during this node are those of its subgraphs."""
        for place in reversed(range(len(self.steps))):
            step = self.steps[place]
            if step.start_ns < start_ns:
                break
            if not step.parent:
                self.steps[place] = step._replace(parent=parent.name)

    def _work(self, event: StepEvent) -> Work:
        if event.work is not None:
            return event.work
        key = event.node, *[spec.shape for spec in (*event.inputs, *event.outputs)]
        if key not in self._works:
            self._works[key] = work(event.node, event.inputs, event.outputs)
        return self._works[key]


@dataclass
class Timeline:
    start_ns: int
    end_ns: int = 0
    thread: int = field(default_factory=threading.get_native_id)
    tasks: list[TaskEvent] = field(default_factory=list)
