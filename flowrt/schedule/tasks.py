"""A compiled partition or a transfer, as a function that Dask can call."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter_ns

import numpy as np

from flowrt.device.backend import Backends, Partition, Program, RunContext
from flowrt.device.tensors import Device
from flowrt.errors import EPFail
from flowrt.graph import Node
from flowrt.graph.weights import WeightStore
from flowrt.partition.transfer import Transfer
from flowrt.schedule.timeline import TaskEvent, Timeline
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.specs import Value, spec_of

Values = dict[str, Value]


@dataclass(frozen=True)
class Run:
    """What the tasks of one run share."""

    context: RunContext
    timeline: Timeline | None = None
    shard: int = 0

    def on(self, threads: int) -> "Run":
        if threads == self.context.threads:
            return self
        return Run(replace(self.context, threads=threads), self.timeline, self.shard)

    def until(self, ended: Callable[[], bool]) -> "Run":
        """The same run, which also stops once `ended` is true."""
        asked = self.context.stopped
        stopped = ended if asked is None else lambda: ended() or asked()
        return Run(replace(self.context, stopped=stopped), self.timeline, self.shard)


class CompiledTask:
    """Its program is compiled when first read, so a cluster's client packs no weights.

    It compiles and runs in a copy of the caller's context variables. NumPy keeps its error state
    there, and Ctrl-C can end a `with np.errstate` block without restoring it.
    """

    def __init__(
        self, task: Partition | Transfer, backends: Backends, weights: WeightStore
    ) -> None:
        self.name = task.name
        self.device = task.device
        self.inputs, self.outputs = boundary(task)
        self._compile = partial(_compile, task, backends, weights)
        self._backends = backends
        self._program: Program | None = None
        self._compiling = ForkSafeLock()

    @property
    def is_compiled(self) -> bool:
        return self._program is not None

    @property
    def program(self) -> Program:
        with self._compiling:
            if self._program is None:
                self._program = copy_context().run(self._compile)
            return self._program

    def __call__(self, run: Run, *sources: Values) -> Values:
        """Its outputs by name. `sources` are the feeds and the results of earlier tasks."""
        known = sources[0] if len(sources) == 1 else ChainMap(*sources)
        results = self.run([known[name] for name in self.inputs], run)
        return dict(zip(self.outputs, results, strict=True))

    def on_host(self, run: Run, *sources: Values) -> Values:
        """As calling it, but with inputs and outputs in host memory, so that Dask can move them."""
        known, device = ChainMap(*sources), Device(self._backends, self.device)
        inputs = [known[name] for name in self.inputs]
        if isinstance(program := self.program, _TransferProgram):
            outputs = self.run(inputs, run, replace(program, move=program.source.checked))
        else:
            outputs = self.run([*map(device.from_host, inputs)], run)
            device.synchronize()
            if device.has_tensors:
                outputs = [*map(device.to_host, outputs)]
        return dict(zip(self.outputs, outputs, strict=True))

    def run(self, inputs: Sequence[Value], run: Run, program: Program | None = None) -> list[Value]:
        program = program or self._program or self.program
        if run.timeline is None:
            return copy_context().run(program.run, inputs, run.context)
        event = TaskEvent(self.name, self.device, perf_counter_ns(), shard=run.shard)
        event.threads = run.context.threads
        results = copy_context().run(program.run, inputs, replace(run.context, recorder=event))
        Device(self._backends, self.device).synchronize()
        event.end_ns = perf_counter_ns()
        run.timeline.tasks.append(event)
        return results


def boundary(task: Partition | Transfer) -> tuple[Sequence[str], Sequence[str]]:
    """The values that a task reads from outside, and those that it gives."""
    inside = task.node if isinstance(task, Transfer) else task.graph
    return inside.inputs, inside.outputs


@dataclass
class _TransferProgram:
    node: Node
    source: Device
    move: Callable[[Value], Value]

    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        start = perf_counter_ns()
        try:
            moved = self.move(inputs[0])
        except EPFail as error:
            raise EPFail(f"{self.node}: {error}") from error
        if context.recorder is not None:
            # Only the side that is in host memory has a type and shape that flowrt can read.
            specs = [spec_of(moved if isinstance(moved, np.ndarray) else inputs[0])]
            context.recorder.step(self.node, start, perf_counter_ns(), specs, specs)
        return [moved]


def _compile(task: Partition | Transfer, backends: Backends, weights: WeightStore) -> Program:
    if isinstance(task, Transfer):
        source, target = Device(backends, task.source), Device(backends, task.device)
        return _TransferProgram(task.node, source, partial(source.send, target=target))
    return backends[task.device].compile(task, weights)
