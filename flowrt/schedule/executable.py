"""A plan with its partitions compiled, lowered once to a Dask graph and run many times."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowrt.device.backend import Backends, Partition, device_kind
from flowrt.device.description import NUMPY, DescribedProgram, PredictingBackend, StepDescription
from flowrt.device.work import assume_sizes, sizes_in, with_sizes
from flowrt.graph import Node
from flowrt.graph.weights import WeightStore
from flowrt.partition.batching.proof import Interaction, SeparateRows, separate_rows
from flowrt.partition.branches import split_branches
from flowrt.partition.in_place import overwritable
from flowrt.partition.plan import TaskPlan
from flowrt.schedule.costs import TASK_SECONDS, Costs, Estimate
from flowrt.schedule.local.schedulers import TaskGroup
from flowrt.schedule.sharding import Shapes
from flowrt.schedule.shutdown import import_dask
from flowrt.schedule.tasks import CompiledTask, Run, Values
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Value

FEEDS = "feeds"
_RUN = "run"
_CHOICES_KEPT = 256
_BRANCHED_SECONDS = 0.05


class Executable:
    def __init__(self, plan: TaskPlan, backends: Backends, weights: WeightStore) -> None:
        self.plan = plan
        self.backends = backends
        self.token = uuid.uuid4().hex
        self.tasks = [CompiledTask(task, backends, weights) for task in plan.tasks]
        self.choices = BoundedCache[tuple[bool, int]](_CHOICES_KEPT)
        """For shapes seen lately: whether to run `branched` instead, and in how many shards."""
        self._weights = weights
        graph = plan.graph
        self.constants = {
            name: weights.array(graph.constants[name])
            for name in graph.outputs
            if name in graph.constants
        }
        """The outputs that are weights."""
        devices = [task.device for task in self.tasks if device_kind(task.device) != "cpu"]
        self.obstacle = f"{devices[0]} takes the batch whole" if devices else None
        """Why a run cannot be split among threads or workers, or None if it can."""
        self._writers = {name: task.name for task in self.tasks for name in task.outputs}
        self._dask_graphs: dict[int, dict[str, Any]] = {}
        given = {v: i for i, v in enumerate(self.tasks[0].outputs)} if len(self.tasks) == 1 else {}
        # If one task gives every output, it is called directly. These are their places in its list.
        self._direct = [given[v] for v in graph.outputs] if {*graph.outputs} <= {*given} else []

    def compile(self) -> None:
        for task in self.tasks:
            _ = task.program

    def describe(self) -> list[StepDescription]:
        """The steps of the partitions whose back ends describe them. Nothing is compiled."""
        steps: list[StepDescription] = []
        for part, task in zip(self.plan.tasks, self.tasks, strict=True):
            if task.is_compiled and isinstance(task.program, DescribedProgram):
                steps += task.program.describe_steps()
            elif isinstance(part, Partition) and not task.is_compiled:
                backend = self.backends[part.device]
                if isinstance(backend, PredictingBackend):
                    steps += backend.predict_steps(part)
        return steps

    def run(self, feeds: Values, run: Run, scheduler: str) -> list[Value]:
        """The plan's outputs. They may still share memory with feeds, weights or each other."""
        if self._direct:
            task = self.tasks[0]
            results = task.run([feeds[name] for name in task.inputs], run)
            return [results[index] for index in self._direct]
        if len(self.tasks) < 2:
            return self.outputs(feeds, [task(run, feeds) for task in self.tasks])
        if self.obstacle and all(len(level) == 1 for level in self.levels):
            return self._run_in_order(feeds, run)
        return self.run_shards([feeds], run, scheduler)[0]

    def _run_in_order(self, feeds: Values, run: Run) -> list[Value]:
        """For partitions that cannot overlap. Dask would cost more than a device's transfers do."""
        values = dict(feeds)
        for task, dead in zip(self.tasks, self._last_reads, strict=True):
            values.update(task(run, values))
            for name in dead:
                del values[name]
        return self.outputs(values, [])

    @cached_property
    def _last_reads(self) -> list[list[str]]:
        """For each task, the values that nothing needs after it."""
        last = {name: task for task in self.tasks for name in task.inputs}
        kept = set(self.plan.graph.outputs)
        return [[n for n in t.inputs if last[n] is t and n not in kept] for t in self.tasks]

    def run_shards(self, shards: Sequence[Values], run: Run, scheduler: str) -> list[list[Value]]:
        """The outputs for each of these feeds, from one Dask graph."""
        data_node = import_dask("dask.task_spec").DataNode
        count, threads, group = len(shards), run.context.threads, TaskGroup()
        run = run.until(lambda: group.stopped)
        each = run.on(max(1, threads // count)) if scheduler == "threads" else run
        given: dict[str, Any] = {}
        for index, feeds in enumerate(shards):
            given[_key(FEEDS, index)] = feeds
            given[_key(_RUN, index)] = replace(each, shard=index)
        graph = self._dask_graph(count) | {k: data_node(k, value) for k, value in given.items()}
        keys = [[_key(name, index) for name in self._final_tasks] for index in range(count)]
        results = group.compute(scheduler, graph, keys, threads)
        return [self.outputs(*pair) for pair in zip(shards, results, strict=True)]

    def outputs(self, feeds: Values, results: Iterable[Mapping[str, Value]]) -> list[Value]:
        values = {**feeds, **self.constants}
        for result in results:
            values.update(result)
        return [values[name] for name in self.plan.graph.outputs]

    def assuming(self, shapes: Shapes) -> Shapes:
        """These shapes, and assumed ones for the inputs that they leave out."""
        graph = self.plan.graph
        sizes = assume_sizes(graph) | sizes_in(graph, shapes)
        found = {name: with_sizes(graph.spec(name), sizes).static_shape for name in graph.inputs}
        return {name: shape for name, shape in found.items() if shape is not None} | dict(shapes)

    def sources(self, values: Iterable[str]) -> list[str]:
        """The names of the tasks that give these values, with `FEEDS` for the others."""
        return list(dict.fromkeys(self._writers.get(name, FEEDS) for name in values))

    @cached_property
    def in_place_pairs(self) -> set[tuple[str, str]]:
        """The inputs that can be updated in place, each with an output that gives the new value."""
        inputs = {new: node.inputs[index] for node, index, new in overwritable(self.plan.graph)}
        outputs = zip(self.plan.output_names, self.plan.graph.outputs, strict=True)
        return {(inputs[value], name) for name, value in outputs if value in inputs}

    @cached_property
    def rows(self) -> SeparateRows | Interaction:
        if self.plan.state:
            return Interaction("joining shards would copy the state that is written in place")
        if not self.plan.on_host:
            return Interaction("its feeds or results are in a device's memory")
        return separate_rows(self.plan.graph)

    @cached_property
    def fixed_rows(self) -> SeparateRows | Interaction:
        """As `rows`, for a model with a fixed batch size."""
        return separate_rows(self.plan.graph, fixed=True)

    @cached_property
    def costs(self) -> Costs:
        """Compiles the programs, to learn which of their steps NumPy runs."""
        self.compile()
        in_numpy = [step.node for step in self.describe() if step.kernel == NUMPY]
        return Costs(self.plan, self.backends, {name for node in in_numpy for name in node.writes})

    @cached_property
    def nominal_costs(self) -> Costs:
        """The costs if every node had a vector kernel. This needs no compiling."""
        return Costs(self.plan, self.backends, ())

    @cached_property
    def branched(self) -> Executable | None:
        """The same nodes, with a task for each heavy branch."""
        costs = self.costs
        # One split serves every shape, so choose it at a size where parallel tasks save time.
        elements = costs.elements_for(_BRANCHED_SECONDS)

        def seconds(node: Node) -> float:
            return costs.of([node]).at(elements).single

        plan = split_branches(self.plan, seconds, TASK_SECONDS)
        return None if plan is None else Executable(plan, self.backends, self._weights)

    @cached_property
    def levels(self) -> list[list[Partition]]:
        """The partitions, each one level after the last that it waits for."""
        levels: list[list[Partition]] = []
        depths = {FEEDS: 0}
        for task, compiled in zip(self.plan.tasks, self.tasks, strict=True):
            depth = max((depths[name] for name in self.sources(compiled.inputs)), default=0)
            depths[task.name] = depth + isinstance(task, Partition)
            if isinstance(task, Partition):
                if depth == len(levels):
                    levels.append([])
                levels[depth].append(task)
        return levels

    @cached_property
    def level_estimates(self) -> tuple[list[list[Estimate]], list[list[Estimate]]]:
        """The estimate of each partition in `levels`, and of each in `branched.levels`."""

        def estimates(levels: Iterable[Iterable[Partition]]) -> list[list[Estimate]]:
            return [[self.costs.of(part.graph) for part in level] for level in levels]

        return estimates(self.levels), estimates((self.branched or self).levels)

    @cached_property
    def _final_tasks(self) -> list[str]:
        return [key for key in self.sources(self.plan.graph.outputs) if key != FEEDS]

    def _dask_graph(self, shards: int) -> dict[str, Any]:
        from dask.task_spec import Task, TaskRef

        if shards not in self._dask_graphs:
            widths = {part.name: len(level) for level in self.levels for part in level}
            graph = {}
            for index in range(shards):
                for task in self.tasks:
                    key, width = _key(task.name, index), widths.get(task.name, 1)
                    needs = [TaskRef(_key(n, index)) for n in (_RUN, *self.sources(task.inputs))]
                    graph[key] = Task(key, _run_with_thread_share, task, width, *needs)
            self._dask_graphs[shards] = graph
        return self._dask_graphs[shards]


def _key(name: str, shard: int) -> str:
    return f"{name}-{shard}"


def _run_with_thread_share(task: CompiledTask, width: int, run: Run, *sources: Values) -> Values:
    """Run one of `width` tasks that divide the run's threads."""
    return task(run.on(max(1, run.context.threads // width)), *sources)
