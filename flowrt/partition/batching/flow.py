"""A dataflow analysis that finds where each value of a graph holds the batch.

Each operator's row rule lists the axes that can carry a batch through it (see `BatchAxis`).
Inferred shapes hold for every batch size, so they show whether that axis keeps its length across a
node, and whether any other size depends on the batch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flowrt.graph import Graph, Node
from flowrt.partition.batching.info import UNBATCHED, Batched, BatchInfo, NotSeparateError, Sizes
from flowrt.partition.batching.subgraphs import BODY_RULES
from flowrt.partition.transfer import TRANSFER
from flowrt_kernels import sizes
from flowrt_kernels.registry import IN_ORDER, BatchAxis, Call
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec

_REPEATING = ("Expand", "Tile")


class RowFlow:
    def __init__(self, graph: Graph, batch: Dim, aliases: Mapping[str, Dim]) -> None:
        """`aliases` maps other symbols for the batch size to `batch`."""
        self.graph = graph
        self.batch = batch
        self._aliases = aliases
        self._infos: dict[str, BatchInfo] = {}

    def follow(self, sources: Sequence[BatchInfo]) -> list[BatchInfo]:
        """Propagate through the graph, from its inputs and then its captures to its outputs."""
        self._infos = dict(zip(self.graph.inputs + self.graph.captures, sources, strict=True))
        for node in self.graph.ordered():
            try:
                infos = dict(zip(node.outputs, self._results(node), strict=True))
                for value in node.writes:
                    self._require_shape(value, infos[value])
                    self._infos[value] = infos[value]
            except NotSeparateError as error:
                raise NotSeparateError(f"{node} {error}") from None
        return [self.info(value) for value in self.graph.outputs]

    def follow_body(self, body: Graph, node: Node, inputs: Sequence[BatchInfo]) -> list[BatchInfo]:
        """Propagate through one of a node's subgraphs, and return its outputs' `BatchInfo`."""
        captures = [self.info(value) for value in node.captures]
        try:
            return RowFlow(body, self.batch, self._aliases).follow([*inputs, *captures])
        except NotSeparateError as error:
            raise NotSeparateError(f"has a subgraph in which {error}") from None

    def info(self, value: str) -> BatchInfo:
        return self._infos.get(value, UNBATCHED)

    def shape(self, value: str) -> Shape:
        spec = self.graph.spec(value)
        if spec.shape is None or spec.kind != "tensor":
            raise NotSeparateError(f"has a value of unknown rank, {value!r}")
        return self._renamed(spec.shape)

    def depends(self, dim: Dim) -> bool:
        """Whether a size may depend on the batch size."""
        return bool(sizes.symbols(dim) & sizes.symbols(self.batch))

    def _renamed(self, dims: Shape) -> Shape:
        if not self._aliases:
            return dims
        return tuple(sizes.substitute(dim, self._aliases) for dim in dims)

    def _results(self, node: Node) -> Sequence[BatchInfo]:
        known = [self.graph.spec(value).dims for value in node.outputs]
        if None not in known:
            return [self._sizes_info(dims or ()) for dims in known]
        # CastLike reads only the type of its second input.
        reads = node.inputs[:1] if node.op == "CastLike" else node.reads
        unbatched = all(self.info(value) == UNBATCHED for value in reads)
        if unbatched and node.pure:
            return [UNBATCHED] * len(node.outputs)
        if node.op in BODY_RULES:
            return BODY_RULES[node.op](self, node)
        if not node.pure and not self._batch_axes(node):
            raise NotSeparateError("draws random numbers or keeps state")
        if unbatched:
            return [UNBATCHED] * len(node.outputs)
        if node.op == "Identity" or node.operator is TRANSFER:
            return [self.info(node.inputs[0])]
        if node.op == "Range" and self._counts_rows(node):
            return [Batched(0, numbers="all")]
        if any(self._numbers(value) for value in reads):
            return [self._follow_row_numbers(node)]
        return self._by_rule(node, reads)

    def _sizes_info(self, dims: Shape) -> BatchInfo:
        elements = frozenset(i for i, dim in enumerate(self._renamed(dims)) if self.depends(dim))
        return Sizes(elements) if elements else UNBATCHED

    def _by_rule(self, node: Node, reads: Sequence[str]) -> list[Batched]:
        if node.operator.rows == IN_ORDER:
            return [self._reshaped(node)]
        for along in self._batch_axes(node):
            if infos := self._try_axis(node, along, reads):
                return infos
        if any(isinstance(self.info(value), Sizes) for value in reads):
            raise NotSeparateError("computes with the batch size")
        raise NotSeparateError("may combine the rows of the batch, or treat them differently")

    def _batch_axes(self, node: Node) -> list[BatchAxis]:
        rule = node.operator.rows
        if not callable(rule):
            return []
        inputs = [self._spec(value) if value else None for value in node.inputs]
        attributes = {**node.operator.defaults, **node.attributes}
        try:
            return list(rule(Call(inputs, attributes, len(node.outputs))))
        except ValueError:
            return []  # The node cannot run, and says why if it is ever reached.

    def _spec(self, value: str) -> Spec:
        return replace(self.graph.spec(value), shape=self.shape(value))

    def _try_axis(self, node: Node, along: BatchAxis, reads: Sequence[str]) -> list[Batched] | None:
        """The outputs' `BatchInfo` if the batch runs along `along`, and otherwise None."""
        written = [(value, along.output_axis(i)) for i, value in enumerate(node.outputs) if value]
        lengths = {self.length(value, axis) for value, axis in written}
        outers: set[Dim] = set()
        for index, value in enumerate(node.inputs):
            info = self.info(value) if value in reads else UNBATCHED
            axis = along.inputs.get(index)
            if isinstance(info, Batched):
                if info.axis != axis:
                    return None
                lengths.add(self.length(value, info.axis))
                outers.add(info.outer)
            elif isinstance(info, Sizes):
                if any((index, element) not in along.stated for element in info.elements):
                    return None
            elif axis is not None and not self._fits_every_shard(
                value, axis, index in along.broadcast
            ):
                return None
        if len(lengths) > 1 or len(outers) > 1 or _quotient(lengths.pop(), self.batch) is None:
            return None
        outer = next(iter(outers), 1)
        return [Batched(along.output_axis(index), outer) for index in range(len(node.outputs))]

    def length(self, value: str, axis: int) -> Dim:
        if self.graph.spec(value).kind == "sequence":
            return self.batch  # as from ZipMap, with an item for each row
        shape = self.shape(value)
        return shape[axis] if axis < len(shape) else -1

    def _fits_every_shard(self, value: str, axis: int, broadcasts: bool) -> bool:
        """Whether an unbatched input is valid on the batch axis, as when it broadcasts."""
        if isinstance(self.batch, int):
            return True  # a fixed batch is not split, and a constant cannot mix rows
        return broadcasts and self.length(value, axis) == 1

    def _reshaped(self, node: Node) -> Batched:
        """Find the batch after a reshape: the sizes before it must keep their product."""
        info = self.info(node.inputs[0])
        if isinstance(info, Batched):
            before = math.prod(self.shape(node.inputs[0])[: info.axis]) * info.outer
            shape = self.shape(node.outputs[0])
            for axis, length in enumerate(shape):
                outer = _quotient(before, math.prod(shape[:axis]))
                fits = outer is not None and _quotient(length, outer * self.batch) is not None
                if outer is not None and fits and self._target_fits(node.input(1), axis):
                    return Batched(axis, outer)
        raise NotSeparateError("is not known to keep each row of the batch in one piece")

    def _target_fits(self, target: str, axis: int) -> bool:
        return self.info(target) in (UNBATCHED, Sizes(frozenset([axis])))

    def _require_shape(self, value: str, info: BatchInfo) -> None:
        if not isinstance(info, Batched) or self.graph.spec(value).kind == "sequence":
            return
        dims = list(self.shape(value))
        rest = _quotient(self.length(value, info.axis), self.batch * info.outer)
        if rest is None or any(
            map(self.depends, [*dims[: info.axis], rest, *dims[info.axis + 1 :]])
        ):
            raise NotSeparateError(f"gives the shape {dims}, which is not one batch of rows")

    def _numbers(self, value: str) -> str | None:
        info = self.info(value)
        return info.numbers if isinstance(info, Batched) else None

    def _counts_rows(self, node: Node) -> bool:
        bounds = [self._renamed(self.graph.spec(value).dims or ()) for value in node.inputs]
        return bounds == [(0,), (self.batch,), (1,)]

    def _follow_row_numbers(self, node: Node) -> Batched:
        """Follow the exported form of `x[arange(batch), columns]`: each row indexes itself."""
        first, *others = node.inputs
        if node.op == "GatherND" and self._indexes_own_row(node):
            indices = self.info(others[0])
            if isinstance(indices, Batched) and indices.axis < len(self.shape(others[0])) - 1:
                return replace(indices, numbers=None)
        elif self._numbers(first) == "all" and not any(map(self._numbers, others)):
            if node.operator.rows == IN_ORDER or node.op in _REPEATING:
                return replace(self._by_rule(node, node.reads)[0], numbers="all")
            shape = self.shape(first)
            last = node.op == "Concat" and node.attribute("axis") in (-1, len(shape) - 1)
            if last and shape[-1] == 1:
                return replace(self._by_rule(node, node.reads)[0], numbers="first column")
        raise NotSeparateError("computes with a row's place in the batch")

    def _indexes_own_row(self, node: Node) -> bool:
        data, indices = node.inputs
        return (
            node.attribute("batch_dims") == 0
            and self.info(data) == Batched(0)
            and self.shape(data)[0] == self.batch
            and (self._numbers(indices) == "first column" or self.shape(indices)[-1] == 1)
        )


def _quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient if the division is exact on every run, and otherwise None."""
    if divisor == 0 or dividend in (0, -1):
        return None
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None
