"""Places a contest graph, and writes the answer as a .paint file."""

from pathlib import Path

import networkx as nx

from flowrt.backends.wse.contest.kernels import Splits
from flowrt.backends.wse.contest.kgraph import KernelGraph, read_kgraph
from flowrt.backends.wse.placer.interface import Block, Objective, PlacedBlock, Shape, Wire
from flowrt.backends.wse.placer.search import least_cycles, place

# A contest graph is placed once and judged by its score, so it gets more moves than a model.
_EFFORT = 6


def solve_file(graph: Path, output: Path | None = None, *, effort: float = 1.0) -> str:
    """The .paint text for a .kgraph file, which is also written to `output` if that is given."""
    text = solve(read_kgraph(graph), effort)
    if output is not None:
        output.write_text(text, encoding="utf-8", newline="\n")
    return text


def solve(graph: KernelGraph, effort: float) -> str:
    names = _flow_order(graph)
    side = max(graph.width, graph.height)
    splits = {kernel: Splits(kernel, side, graph.memory) for kernel in graph.kernels.values()}
    shapes = {kernel: options.pareto_front() for kernel, options in splits.items()}
    blocks = [Block(name, shapes[graph.kernels[name]]) for name in names]
    objective = Objective(*graph.weights)
    if objective.adapter and (time := least_cycles(blocks, graph.width, graph.height)):
        shapes = {kernel: splits[kernel].near_front(shapes[kernel], time) for kernel in splits}
        blocks = [Block(name, shapes[graph.kernels[name]]) for name in names]
    index = {name: number for number, name in enumerate(names)}
    wires = [Wire(index[source], index[target]) for source, target in graph.edges]
    placement = place(blocks, wires, graph.width, graph.height, objective, effort=effort * _EFFORT)

    lines = ['include "common.paint"']
    for block, where in zip(blocks, placement.placed, strict=True):
        options = splits[graph.kernels[block.name]]
        lines += _paint(block.name, options, block.shapes[where.shape], where)
    return "\n".join([*lines, f"kmap = union( {' '.join(names)} )", ""])


def _flow_order(graph: KernelGraph) -> list[str]:
    """A topological order that keeps each branch together. Cycles do no harm."""
    flow: nx.DiGraph[str] = nx.DiGraph()
    flow.add_nodes_from(graph.kernels)
    flow.add_edges_from(graph.edges)
    sources_first = sorted(graph.kernels, key=lambda name: flow.in_degree(name) > 0)
    start = ""
    flow.add_edges_from((start, name) for name in sources_first)
    return list(nx.dfs_postorder_nodes(flow, start))[-2::-1]


def _paint(name: str, splits: Splits, shape: Shape, where: PlacedBlock) -> list[str]:
    h, w, c = shape.takes
    k_values = splits.k_values(shape.takes, shape.cycles)
    arguments = [*splits.kernel.sizes, h, w, *[c] * len(k_values), *k_values]
    return [
        f"{name} = {splits.kernel.op}( {' '.join(map(str, arguments))} )",
        f"{name} : name('{name})",
        f"{name} : place({where.x} {where.y} {'R90' if where.rotated else 'R0'})",
    ]
