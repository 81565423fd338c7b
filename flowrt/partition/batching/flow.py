"""Follow a batch through a graph: from the roles of each node's inputs, those of its outputs.

Operators declare their lanes. Inferred shapes hold for every batch size, so they then show that
a lane is as long after a node as before it, and that no other size depends on the batch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flowrt.graph import Graph, Node
from flowrt.partition.batching.roles import SHARED, Batched, Measured, NotSeparateError, Role
from flowrt.partition.batching.subgraphs import BODY_RULES
from flowrt.partition.transfer import TRANSFER
from flowrt_kernels import sizes
from flowrt_kernels.registry import IN_ORDER, BatchAxis, Call
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec

_REPEATING = ("Expand", "Tile")


class RowFlow:
    def __init__(self, graph: Graph, batch: Dim, aliases: Mapping[str, Dim]) -> None:
        """`aliases` gives other names of the batch size."""
        self.graph = graph
        self.batch = batch
        self._aliases = aliases
        self._roles: dict[str, Role] = {}

    def follow(self, sources: Sequence[Role]) -> list[Role]:
        """The roles of the graph's outputs, from those of its inputs and then its captures."""
        self._roles = dict(zip(self.graph.inputs + self.graph.captures, sources, strict=True))
        for node in self.graph.ordered():
            try:
                roles = dict(zip(node.outputs, self._results(node), strict=True))
                for value in node.writes:
                    self._require_shape(value, roles[value])
                    self._roles[value] = roles[value]
            except NotSeparateError as error:
                raise NotSeparateError(f"{node} {error}") from None
        return [self.role(value) for value in self.graph.outputs]

    def inside(self, body: Graph, node: Node, inputs: Sequence[Role]) -> list[Role]:
        """The roles of the outputs of one of a node's subgraphs."""
        captures = [self.role(value) for value in node.captures]
        try:
            return RowFlow(body, self.batch, self._aliases).follow([*inputs, *captures])
        except NotSeparateError as error:
            raise NotSeparateError(f"has a subgraph in which {error}") from None

    def role(self, value: str) -> Role:
        return self._roles.get(value, SHARED)

    def shape(self, value: str) -> Shape:
        spec = self.graph.spec(value)
        if spec.shape is None or spec.kind != "tensor":
            raise NotSeparateError(f"has a value of unknown rank, {value!r}")
        return self._renamed(spec.shape)

    def depends(self, dim: Dim) -> bool:
        """Whether a size may change with the batch's."""
        return bool(sizes.symbols(dim) & sizes.symbols(self.batch))

    def _renamed(self, dims: Shape) -> Shape:
        if not self._aliases:
            return dims
        return tuple(sizes.substitute(dim, self._aliases) for dim in dims)

    def _results(self, node: Node) -> Sequence[Role]:
        known = [self.graph.spec(value).dims for value in node.outputs]
        if None not in known:
            return [self._measured(dims or ()) for dims in known]
        # CastLike reads only the type of its second input.
        reads = node.inputs[:1] if node.op == "CastLike" else node.reads
        shared = all(self.role(value) == SHARED for value in reads)
        if shared and node.pure:
            return [SHARED] * len(node.outputs)
        if node.op in BODY_RULES:
            return BODY_RULES[node.op](self, node)
        if not node.pure and not self._lanes(node):
            raise NotSeparateError("draws random numbers or keeps state")
        if shared:
            return [SHARED] * len(node.outputs)
        if node.op == "Identity" or node.operator is TRANSFER:
            return [self.role(node.inputs[0])]
        if node.op == "Range" and self._counts_rows(node):
            return [Batched(0, numbers="all")]
        if any(self._numbers(value) for value in reads):
            return [self._with_row_numbers(node)]
        return self._by_rule(node, reads)

    def _measured(self, dims: Shape) -> Role:
        elements = frozenset(i for i, dim in enumerate(self._renamed(dims)) if self.depends(dim))
        return Measured(elements) if elements else SHARED

    def _by_rule(self, node: Node, reads: Sequence[str]) -> list[Batched]:
        if node.operator.rows == IN_ORDER:
            return [self._regrouped(node)]
        for lane in self._lanes(node):
            if roles := self._along(node, lane, reads):
                return roles
        if any(isinstance(self.role(value), Measured) for value in reads):
            raise NotSeparateError("computes with the batch size")
        raise NotSeparateError("may combine the rows of the batch, or treat them differently")

    def _lanes(self, node: Node) -> list[BatchAxis]:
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

    def _along(self, node: Node, lane: BatchAxis, reads: Sequence[str]) -> list[Batched] | None:
        """The outputs' roles, if the batch runs along this lane."""
        written = [(value, lane.output_axis(i)) for i, value in enumerate(node.outputs) if value]
        lengths = {self.length(value, axis) for value, axis in written}
        outers: set[Dim] = set()
        for index, value in enumerate(node.inputs):
            role, axis = self.role(value) if value in reads else SHARED, lane.inputs.get(index)
            if isinstance(role, Batched):
                if role.axis != axis:
                    return None
                lengths.add(self.length(value, role.axis))
                outers.add(role.outer)
            elif isinstance(role, Measured):
                if any((index, element) not in lane.stated for element in role.elements):
                    return None
            elif axis is not None and not self._serves_all(value, axis, index in lane.broadcast):
                return None
        if len(lengths) > 1 or len(outers) > 1 or _quotient(lengths.pop(), self.batch) is None:
            return None
        outer = next(iter(outers), 1)
        return [Batched(lane.output_axis(index), outer) for index in range(len(node.outputs))]

    def length(self, value: str, axis: int) -> Dim:
        if self.graph.spec(value).kind == "sequence":
            return self.batch  # as from ZipMap, with an item for each row
        shape = self.shape(value)
        return shape[axis] if axis < len(shape) else -1

    def _serves_all(self, value: str, axis: int, broadcasts: bool) -> bool:
        """Whether a shared value may lie along the batch."""
        if isinstance(self.batch, int):
            return True  # Nothing is split, and a constant for each row carries no other's data.
        return broadcasts and self.length(value, axis) == 1

    def _regrouped(self, node: Node) -> Batched:
        """An element stays in its row if as many blocks precede the batch afterwards as before."""
        role = self.role(node.inputs[0])
        if isinstance(role, Batched):
            before = math.prod(self.shape(node.inputs[0])[: role.axis]) * role.outer
            shape = self.shape(node.outputs[0])
            for axis, length in enumerate(shape):
                outer = _quotient(before, math.prod(shape[:axis]))
                fits = outer is not None and _quotient(length, outer * self.batch) is not None
                if outer is not None and fits and self._only_states(node.input(1), axis):
                    return Batched(axis, outer)
        raise NotSeparateError("is not known to keep each row of the batch in one piece")

    def _only_states(self, target: str, axis: int) -> bool:
        return self.role(target) in (SHARED, Measured(frozenset([axis])))

    def _require_shape(self, value: str, role: Role) -> None:
        if not isinstance(role, Batched) or self.graph.spec(value).kind == "sequence":
            return
        dims = list(self.shape(value))
        rest = _quotient(self.length(value, role.axis), self.batch * role.outer)
        if rest is None or any(
            map(self.depends, [*dims[: role.axis], rest, *dims[role.axis + 1 :]])
        ):
            raise NotSeparateError(f"gives the shape {dims}, which is not one batch of rows")

    def _numbers(self, value: str) -> str | None:
        role = self.role(value)
        return role.numbers if isinstance(role, Batched) else None

    def _counts_rows(self, node: Node) -> bool:
        bounds = [self._renamed(self.graph.spec(value).dims or ()) for value in node.inputs]
        return bounds == [(0,), (self.batch,), (1,)]

    def _with_row_numbers(self, node: Node) -> Batched:
        """Follow `x[arange(batch), columns]`, as exporters spell it: each row indexes itself."""
        first, *others = node.inputs
        if node.op == "GatherND" and self._indexes_own_row(node):
            indices = self.role(others[0])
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
            and self.role(data) == Batched(0)
            and self.shape(data)[0] == self.batch
            and (self._numbers(indices) == "first column" or self.shape(indices)[-1] == 1)
        )


def _quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is whole on every run."""
    if divisor == 0 or dividend in (0, -1):
        return None
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None
