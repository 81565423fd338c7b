"""Divide a graph into regions that can each run without waiting on a later one."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence

from flowrt.graph.graph import Graph
from flowrt.graph.node import Node


def group_by_label(
    graph: Graph, label: Callable[[Node], str | None]
) -> list[tuple[str | None, list[Node]]]:
    """Split the nodes into a few groups of one label each, in topological order.

    A node labelled None joins whichever group is being built when its inputs are ready.
    """
    order = graph.ordered()
    labels = {node: label(node) for node in order}
    if len(distinct := set(labels.values())) == 1:
        return [(distinct.pop(), order)]
    rank = {node: index for index, node in enumerate(order)}
    waiting = {node: len({v for v in node.reads if graph.producer(v)}) for node in order}
    ready: dict[str | None, list[int]] = defaultdict(list)
    for node in order:
        if not waiting[node]:
            ready[labels[node]].append(rank[node])
    runs: list[tuple[str | None, list[Node]]] = []
    current: str | None = None
    run: list[Node] = []
    while any(ready.values()):
        queues = [queue for queue in (ready[current], ready[None]) if queue]
        if not queues:
            if current is not None:
                runs.append((current, run))
                run = []
            current = min((queue[0], name) for name, queue in ready.items() if queue)[1]
            continue
        node = order[heapq.heappop(min(queues, key=lambda queue: queue[0]))]
        run.append(node)
        for value in node.writes:
            for reader in graph.consumers(value):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready[labels[reader]], rank[reader])
    return [*runs, (current, run)] if run else runs


def extract(graph: Graph, nodes: Sequence[Node], name: str) -> Graph:
    """The nodes as a closed graph, whose outputs are the values that the rest of `graph` needs."""
    region = Graph(name)
    for node in nodes:
        region.add(node)
    read = dict.fromkeys(value for node in nodes for value in node.reads)
    written = [value for node in nodes for value in node.writes]
    results = set(graph.outputs)
    region.constants = {value: graph.constants[value] for value in read if value in graph.constants}
    region.inputs = [v for v in read if v not in region.constants and not region.producer(v)]
    region.outputs = [
        value
        for value in written
        if value in results or graph.consumer_count(value) > region.consumer_count(value)
    ]
    region.specs = {value: graph.spec(value) for value in region.inputs + written}
    return region
