"""Cut partitions so that independent branches become tasks that can run side by side.

Any interval of a topological order can be extracted without creating a cycle, and its connected
components are independent. So this searches for the intervals that gain most from parallelism.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from flowrt.device.backend import Partition, device_kind
from flowrt.graph import Graph, Node
from flowrt.graph.lazy_networkx import nx
from flowrt.graph.regions import extract
from flowrt.partition.plan import TaskPlan
from flowrt.partition.transfer import Transfer

# Nodes visited in one partition, which keeps the search under a second on any graph.
_MAX_VISITS = 100_000

Seconds = Callable[[Node], float]


@dataclass(frozen=True)
class _Interval:
    start: int
    end: int
    saving: float


def split_branches(plan: TaskPlan, seconds: Seconds, task_seconds: float) -> TaskPlan | None:
    """The plan with a partition for each branch that saves more than tasks cost, if any does."""
    tasks: list[Partition | Transfer] = []
    placements = dict(plan.placements)
    for task in plan.tasks:
        if isinstance(task, Transfer) or device_kind(task.device) != "cpu":
            tasks.append(task)
            continue
        for branches in _sections(task.graph, seconds, task_seconds):
            for number, nodes in enumerate(branches, 1):
                tasks.append(replace(task, graph=extract(plan.graph, nodes, task.name)))
                why = f"; branch {number} of {len(branches)} that run side by side"
                for node in nodes if len(branches) > 1 else ():
                    old = placements[node]
                    placements[node] = replace(old, reason=old.reason + why)
    if len(tasks) == len(plan.tasks):
        return None
    return replace(plan, placements=placements, tasks=list(_renumbered(tasks)))


def _renumbered(tasks: Sequence[Partition | Transfer]) -> Iterator[Partition | Transfer]:
    count = 0
    for task in tasks:
        if isinstance(task, Partition):
            task = replace(task, name=f"partition{count}")
            count += 1
        yield task


def _sections(graph: Graph, seconds: Seconds, task_seconds: float) -> Iterator[list[list[Node]]]:
    """The graph from first to last, each section as its independent branches."""
    order = graph.ordered()
    cost = {node: seconds(node) for node in order}
    after_forks = [i + 1 for i, node in enumerate(order[:-1]) if _forks(graph, node)]
    starts = [0, *after_forks][:: 1 + len(after_forks) * len(order) // _MAX_VISITS]
    found = [_best_interval(graph, order, start, cost.__getitem__) for start in starts]
    chosen: list[_Interval] = []
    for interval in sorted(found, key=lambda interval: -interval.saving):
        apart = all(interval.end <= other.start or other.end <= interval.start for other in chosen)
        if apart and interval.saving > 3 * task_seconds:
            chosen.append(interval)
    done = 0
    for interval in sorted(chosen, key=lambda interval: interval.start):
        if done < interval.start:
            yield [order[done : interval.start]]
        nodes = order[interval.start : interval.end]
        yield _branches(graph, nodes, cost.__getitem__, task_seconds)
        done = interval.end
    if done < len(order):
        yield [order[done:]]


def _forks(graph: Graph, node: Node) -> bool:
    return len({reader for value in node.writes for reader in graph.consumers(value)}) > 1


class _Components:
    """The connected components of a growing set of nodes, and the time of each."""

    def __init__(self, graph: Graph, seconds: Seconds) -> None:
        self._graph = graph
        self._seconds = seconds
        self.roots: nx.utils.UnionFind[Node] = nx.utils.UnionFind()
        self.times: dict[Node, float] = {}

    def add(self, node: Node) -> float:
        """Returns the time of the part that the node is then in."""
        producers = filter(None, map(self._graph.producer, node.reads))
        joined = {self.roots[other] for other in producers if other in self.roots.parents}
        time = self._seconds(node) + sum(sorted(self.times.pop(root) for root in joined))
        self.roots.union(node, *joined)
        self.times[self.roots[node]] = time
        return time


def _best_interval(graph: Graph, order: Sequence[Node], start: int, seconds: Seconds) -> _Interval:
    parts = _Components(graph, seconds)
    best = _Interval(start, start, 0)
    total = longest = 0.0
    for end, node in enumerate(order[start:], start + 1):
        total += seconds(node)
        longest = max(longest, parts.add(node))
        # On a tie the longer interval wins, which keeps a branch's tail with it.
        if total - longest >= best.saving * (1 - 1e-9):
            best = _Interval(start, end, total - longest)
    return best


def _branches(
    graph: Graph, nodes: Sequence[Node], seconds: Seconds, task_seconds: float
) -> list[list[Node]]:
    """The connected components. One too small for a task of its own joins the one before it."""
    parts = _Components(graph, seconds)
    for node in nodes:
        parts.add(node)
    members: dict[Node, list[Node]] = {}
    for node in nodes:
        members.setdefault(parts.roots[node], []).append(node)
    branches: list[list[Node]] = []
    last_time = 0.0
    for root, part in members.items():
        if branches and min(last_time, parts.times[root]) < 2 * task_seconds:
            branches[-1] += part
            last_time += parts.times[root]
        else:
            branches.append(part)
            last_time = parts.times[root]
    return branches
