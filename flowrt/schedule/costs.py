"""Estimate a plan's time, to choose among whole runs, batch shards and parallel branches.

A new shape comes with nearly every call, so each node is costed once, at two sizes, and its time
is taken to be linear in the number of elements fed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from flowrt.device.backend import Backends
from flowrt.device.work import ASSUMED_BATCH, assume_sizes, byte_count, with_sizes
from flowrt.graph import Graph, Node
from flowrt.partition.plan import TaskPlan
from flowrt_kernels.dtypes import STRING

TASK_SECONDS = 2.5e-4
"""What Dask's local scheduler spends on a task, with the hand-over between threads."""

# The share of a threaded kernel's time that more threads do not shorten.
_UNTHREADED_SHARE = 0.04
# How many times slower NumPy is than a vector kernel: for one pass over memory, and for other work.
# The real factors are often larger. Small ones favour running the batch whole, which is safe.
_ONE_PASS_SLOWDOWN = 2
_NUMPY_SLOWDOWN = 10
_NUMPY_CALL_SECONDS = 2e-5
_COPY_BYTES_PER_SECOND = 5e9
_LARGE_BATCH = 32

# The elementwise operators whose NumPy kernels are one cheap pass over memory.
_ONE_PASS = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Relu", "Cast", "Where"})


@dataclass(frozen=True)
class Load:
    """Seconds on one thread, in three parts that gain differently from more threads."""

    threaded: float = 0
    """In kernels that share their work among threads."""
    single: float = 0
    """In kernels that use one thread, and can run beside others."""
    locked: float = 0
    """In Python, where only one thread runs at a time."""

    @property
    def total(self) -> float:
        return self.threaded + self.single + self.locked

    def seconds(self, threads: int) -> float:
        shared = self.threaded * (1 - _UNTHREADED_SHARE)
        return self.total - shared + shared / threads

    def __add__(self, other: Load) -> Load:
        return Load(
            self.threaded + other.threaded, self.single + other.single, self.locked + other.locked
        )


@dataclass(frozen=True)
class Estimate:
    fixed: Load = Load()
    each: Load = Load()
    """For each element fed."""

    def at(self, elements: float) -> Load:
        fixed, each = self.fixed, self.each
        return Load(
            fixed.threaded + elements * each.threaded,
            fixed.single + elements * each.single,
            fixed.locked + elements * each.locked,
        )


class Costs:
    def __init__(self, plan: TaskPlan, backends: Backends, numpy_values: Collection[str]) -> None:
        """`numpy_values` are those that NumPy computes, as opposed to the vector kernels."""
        graph = self._graph = plan.graph
        self._sizes = _two_sets_of_sizes(graph)
        self._elements = [_elements_fed(graph, sizes) for sizes in self._sizes]
        self._nodes: dict[Node, Estimate] = {}
        # With fixed sizes, the two sets are the same, and one cost is enough.
        sized = self._sizes if self._elements[1] > self._elements[0] else self._sizes[:1]
        for part in plan.partitions:
            nodes = list(part.graph)
            in_numpy = {node for node in nodes if any(v in numpy_values for v in node.writes)}
            for node in nodes:
                line = self._fit_line([backends[part.device].cost(graph, node, s) for s in sized])
                if node in in_numpy:
                    self._nodes[node] = self._in_numpy(node, *line, len(in_numpy) == len(nodes))
                else:
                    self._nodes[node] = Estimate(Load(line[0]), Load(line[1]))
        self.whole = self.of(self._nodes)
        self._output_size = self._fit_line([_output_bytes(graph, sizes) for sizes in self._sizes])

    def of(self, nodes: Iterable[Node]) -> Estimate:
        parts = [self._nodes[node] for node in nodes]
        if len(parts) == 1:
            return parts[0]
        return Estimate(_sum([part.fixed for part in parts]), _sum([part.each for part in parts]))

    def elements_for(self, seconds: float) -> float:
        """How many must be fed for the single-threaded kernels to take this long."""
        return seconds / self.whole.each.single if self.whole.each.single else 0

    def joining_seconds(self, elements: float) -> float:
        """The time to join the shards' outputs."""
        return (self._output_size[0] + elements * self._output_size[1]) / _COPY_BYTES_PER_SECOND

    def _fit_line(self, values: Sequence[float]) -> tuple[float, float]:
        """The intercept and slope, against elements fed, of values at the two sets of sizes."""
        few, many = self._elements
        slope = max(0, values[1] - values[0]) / (many - few) if many > few else 0
        return max(0, values[0] - slope * few), slope

    def _in_numpy(self, node: Node, fixed: float, each: float, blas_threads: bool) -> Estimate:
        call = Load(locked=_NUMPY_CALL_SECONDS)
        if node.operator.kind == "view":
            return Estimate(call)
        if node.operator.kind == "product" and not self._holds_the_gil(node):
            kind = "threaded" if blas_threads else "single"
        else:
            kind = "locked" if self._holds_the_gil(node) else "single"
            fixed, each = fixed * numpy_slowdown(node), each * numpy_slowdown(node)
        return Estimate(call + Load(**{kind: fixed}), Load(**{kind: each}))

    def _holds_the_gil(self, node: Node) -> bool:
        specs = [*map(self._graph.spec, node.reads + node.writes)]
        objects = any(spec.kind != "tensor" or spec.dtype == STRING for spec in specs)
        return objects or bool(node.subgraphs) or node.operator.custom


def _sum(loads: Sequence[Load]) -> Load:
    return Load(*(sum(map(attrgetter(part), loads)) for part in ("threaded", "single", "locked")))


def numpy_slowdown(node: Node) -> int:
    """How many times as long as a vector kernel NumPy takes. A product goes to BLAS."""
    operator = node.operator
    one_pass = operator.moves_data or operator.kind == "fill" or node.op in _ONE_PASS
    return _ONE_PASS_SLOWDOWN if one_pass or operator.kind == "product" else _NUMPY_SLOWDOWN


def side_by_side(loads: Sequence[Load], threads: int) -> float:
    """Seconds for tasks that start together and divide the threads among them."""
    if len(loads) == 1:
        return loads[0].seconds(threads)
    # Only one task at a time can use the kernels' thread pool, so assume one thread for each.
    free = [load.threaded + load.single for load in loads]
    return max(*free, sum(free) / threads) + sum(load.locked for load in loads)


def _two_sets_of_sizes(graph: Graph) -> tuple[dict[str, int], dict[str, int]]:
    small = assume_sizes(graph)
    leading = {name: _LARGE_BATCH for name, size in small.items() if size == ASSUMED_BATCH}
    return small, small | (leading or {name: 2 * size for name, size in small.items()})


def _elements_fed(graph: Graph, sizes: Mapping[str, int]) -> int:
    counts = [with_sizes(graph.spec(name), sizes).size for name in graph.inputs]
    return sum(count for count in counts if isinstance(count, int))


def _output_bytes(graph: Graph, sizes: Mapping[str, int]) -> int:
    return sum(byte_count(with_sizes(graph.spec(name), sizes)) for name in graph.outputs)
