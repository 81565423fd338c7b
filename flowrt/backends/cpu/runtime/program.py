"""A flat list of steps over numbered slots, each emptied after its last reader."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from flowrt.backends.cpu.runtime.blas import with_blas_threads
from flowrt.device.backend import RunContext
from flowrt.device.description import StepDescription
from flowrt.graph import Graph
from flowrt.graph.weights import WeightStore
from flowrt_kernels.specs import Value


class Step(Protocol):
    inputs: Sequence[str]
    outputs: Sequence[str]
    native: bool
    """Whether it runs on flowrt's own threads, as opposed to NumPy's."""
    may_use_blas: bool

    def run(self, inputs: list[Value], context: RunContext) -> Sequence[Value]: ...


class CpuProgram:
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        weights: WeightStore,
        describe: Callable[[], Sequence[StepDescription]],
    ) -> None:
        given = graph.inputs + graph.captures
        used = [name for step in steps for name in (*step.inputs, *step.outputs)]
        # Omitted inputs read the slot named "", and omitted outputs go to one past the end.
        names = list(dict.fromkeys([*given, "", *used, *graph.outputs]))
        slots = {name: slot for slot, name in enumerate(names)}
        self._initial = [
            weights.array(graph.constants[name]) if name in graph.constants else None
            for name in [*names[len(given) :], ""]
        ]
        self._outputs = [slots[name] for name in graph.outputs]
        last_use = {n: i for i, step in enumerate(steps) for n in (*step.inputs, *step.outputs)}
        freed = defaultdict(list)
        for name in last_use.keys() - {"", *graph.outputs}:
            freed[last_use[name]].append(slots[name])
        self._steps = [
            (
                step.run,
                [slots[name] for name in step.inputs],
                [slots[name] if name else len(names) for name in step.outputs],
                freed[index],
            )
            for index, step in enumerate(steps)
        ]
        self.describe_steps = describe
        self.output_specs = [graph.spec(name) for name in graph.outputs]
        self.uses_thread_pool = any(step.native for step in steps)
        self._uses_numpy = not all(step.native for step in steps)
        self._may_use_blas = any(step.may_use_blas for step in steps)

    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        if not self._uses_numpy:
            return self.run_steps(inputs, context)
        return self._run_with_numpy(inputs, context)

    @np.errstate(all="ignore")
    def _run_with_numpy(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        if not self._may_use_blas:  # Setting its threads costs more than a small operator does.
            return self.run_steps(inputs, context)
        # BLAS threads spin after each product, which would take cores from the vector kernels.
        threads = 1 if self.uses_thread_pool else context.threads
        return with_blas_threads(threads, self.run_steps, inputs, context)

    def run_steps(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        context.check_stopped()
        slots = [*inputs, *self._initial]
        for run, reads, writes, freed in self._steps:
            results = run([slots[slot] for slot in reads], context)
            for slot, result in zip(writes, results, strict=True):
                slots[slot] = result
            for slot in freed:
                slots[slot] = None
            if context.stopped is not None:
                context.check_stopped()
        return [slots[slot] for slot in self._outputs]
