"""Recognize scaled dot-product attention, starting from its Softmax."""

from dataclasses import dataclass, field

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.matching import is_float32, is_op, producer, scalar, scaling, sole_consumer
from flowrt.passes.proposal import Builder, Declined, Proposal, Propose, indexed_rule
from flowrt.passes.rules.shapes import SizeSources
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.sizes import Shape

# Scalings, regroupings and the bias, between the first product and the Softmax.
_MAX_STEPS = 6


@dataclass
class _Match:
    """The parts of softmax(scale * q @ keys + bias) @ v. `keys` is k transposed."""

    nodes: list[Node] = field(default_factory=list)
    q: str = ""
    keys: str = ""
    v: str = ""
    scale: float = 1.0
    bias: str = ""
    biased: Shape = ()
    """The shape of the scores where the bias is added."""
    regrouped: bool = False
    """A Reshape merges or splits the scores' leading axes."""
    zeroes_nan: bool = False


@indexed_rule("Softmax")
def fuse_attention(graph: Graph) -> Propose:
    sources = SizeSources(graph)

    def propose(softmax: Node) -> Proposal:
        scores = softmax.inputs[0]
        rank = graph.spec(scores).rank
        if rank not in (3, 4) or softmax.attribute("axis") not in (-1, rank - 1):
            return None
        match = _scores(graph, scores, _MAX_STEPS) if is_float32(graph, scores) else None
        if match is None or not _follow(graph, match, softmax):
            return None
        if any(graph.spec(value).rank not in (3, 4) for value in (match.q, match.keys, match.v)):
            return Declined("q, k and v must have rank 3 or 4")
        if not np.finfo(FLOAT32).tiny <= abs(match.scale) <= float(np.finfo(FLOAT32).max):
            return Declined("the scale does not fit in float32")
        return _fuse(graph, sources, match, softmax)

    return propose


def _scores(graph: Graph, value: str, steps: int) -> _Match | None:
    """Walk back from the Softmax to the product of q and k."""
    node = producer(graph, value, "Add", "Div", "MatMul", "Mul", "Reshape")
    if node is None or steps < 0 or graph.spec(value).rank not in (3, 4):
        return None
    match = None
    if node.op == "MatMul":
        match = _Match()
        match.q, match.keys = (_unscaled(graph, match, operand) for operand in node.inputs)
    elif node.op == "Add":
        match = _biased(graph, node, steps)
    elif node.op == "Reshape":
        if _keeps_matrices(graph, node) and (match := _scores(graph, node.inputs[0], steps - 1)):
            match.regrouped = True
    elif (scaled := scaling(graph, node)) and (match := _scores(graph, scaled[0], steps - 1)):
        if match.bias:
            return None
        match.scale *= scaled[1]
    if match:
        match.nodes.append(node)
    return match


def _biased(graph: Graph, add: Node, steps: int) -> _Match | None:
    for scores, bias in (add.inputs, add.inputs[::-1]):
        match = _scores(graph, scores, steps - 1)
        if match and not match.bias and graph.spec(scores).rank == graph.spec(add.outputs[0]).rank:
            match.bias, match.biased = bias, _shape(graph, scores)
            return match
    return None


def _unscaled(graph: Graph, match: _Match, value: str) -> str:
    node = graph.producer(value)
    scaled = scaling(graph, node) if graph.consumer_count(value) == 1 else None
    if node is None or scaled is None:
        return value
    match.nodes.append(node)
    match.scale *= scaled[1]
    return scaled[0]


def _follow(graph: Graph, match: _Match, softmax: Node) -> bool:
    """Walk on from the Softmax to the product with v."""
    match.nodes.append(softmax)
    weights = softmax.outputs[0]
    if guard := _nan_guard(graph, weights):
        match.nodes += guard
        match.zeroes_nan, weights = True, guard[-1].outputs[0]
    reshape = sole_consumer(graph, weights, "Reshape")
    if reshape and _keeps_matrices(graph, reshape):
        match.nodes.append(reshape)
        match.regrouped, weights = True, reshape.outputs[0]
    product = sole_consumer(graph, weights, "MatMul")
    if product is None or product.inputs[0] != weights:
        return False
    match.nodes.append(product)
    match.v = product.inputs[1]
    return True


def _nan_guard(graph: Graph, weights: str) -> list[Node]:
    """The nodes of Where(IsNaN(weights), 0, weights), which PyTorch adds for rows wholly masked."""
    for test in graph.consumers(weights) if graph.consumer_count(weights) == 2 else ():
        where = sole_consumer(graph, test.outputs[0], "Where") if is_op(test, "IsNaN") else None
        if where and where.inputs[2] == weights and scalar(graph, where.inputs[1], weights) == 0:
            return [test, where]
    return []


def _keeps_matrices(graph: Graph, reshape: Node) -> bool:
    given, wanted = _shape(graph, reshape.inputs[0]), _shape(graph, reshape.outputs[0])
    return min(len(given), len(wanted)) >= 3 and given[-2:] == wanted[-2:]


def _fuse(graph: Graph, sources: SizeSources, match: _Match, softmax: Node) -> Proposal:
    new = Builder(graph, softmax)
    q_shape, keys, v_shape = (_shape(graph, value) for value in (match.q, match.keys, match.v))
    shapes = [q_shape, (*keys[:-2], keys[-1], keys[-2]), v_shape]
    wanted, bias = _shape(graph, match.nodes[-1].outputs[0]), _shape(graph, match.bias)
    heads = _batch_and_heads(graph, match, [*shapes, wanted])
    if heads is None and match.regrouped:
        return Declined("the leading axes are regrouped, and may broadcast")
    if not _fits_keys(bias, keys, v_shape):
        return Declined("the bias may be wider than the keys")
    k = new.add("Transpose", match.keys, perm=(0, 1, 3, 2) if len(keys) == 4 else (0, 2, 1))
    operands = [
        _rank_4(new, value, shape)
        if heads is None
        else sources.reshape(new, value, shape, heads + shape[-2:])
        for value, shape in zip((match.q, k, match.v), shapes, strict=True)
    ]
    if None in operands or not wanted:
        return Declined("the batch size is not at hand")
    q, k, v = filter(None, operands)
    if not _fits_queries(bias, match.biased):
        q = _widened(new, q, match.bias)
    fused = new.add("flowrt.Attention", q, k, v, match.bias, scale=match.scale)
    result = _zero_nan_rows(new, fused, v) if match.zeroes_nan else fused
    if heads is not None:
        joined = sources.reshape(new, result, heads + wanted[-2:], wanted)
    else:
        joined = result if len(wanted) == 4 else new.add("Squeeze", result, new.ints([0]))
    return new.replace(match.nodes, joined, main=fused) if joined else None


def _batch_and_heads(graph: Graph, match: _Match, shapes: list[Shape]) -> Shape | None:
    """[B,H], where the model joins them as [B*H] for some of the steps and nothing broadcasts."""
    join = producer(graph, match.q, "Reshape")
    parted = _shape(graph, join.inputs[0]) if join and _keeps_matrices(graph, join) else ()
    if match.bias and (len(match.biased) == 4 or match.regrouped):
        parted = match.biased
    elif match.bias:
        return None
    elif len(shapes[0]) == 4:
        parted = shapes[0]
    if len(parted) != 4 or not (match.regrouped or len(shapes[0]) == 3):
        return None
    if match.bias and not _fits_queries(_shape(graph, match.bias), match.biased):
        return None
    forms = (parted[:2], (parted[0] * parted[1],))
    q, keys, v, result = (shape[:-2] for shape in shapes)
    return parted[:2] if q == keys and v == result and q in forms and v in forms else None


def _rank_4(new: Builder, value: str, shape: Shape) -> str:
    return value if len(shape) == 4 else new.add("Unsqueeze", value, new.ints([0]))


def _fits_keys(bias: Shape, keys: Shape, v: Shape) -> bool:
    """Whether the bias is no longer than the keys, on any run where the product with v works."""
    return bias[-1:] in ((), (1,), keys[-1:]) or keys[-1] == v[-2] or sizes.least(keys[-1]) > 1


def _fits_queries(bias: Shape, scores: Shape) -> bool:
    """Whether the bias leaves the other axes of the scores as they are."""
    pairs = zip(bias[-2::-1], scores[-2::-1], strict=False)
    return all(dim in (1, size) or sizes.least(size) > 1 for dim, size in pairs)


def _widened(new: Builder, q: str, bias: str) -> str:
    """q, broadcast as the bias would broadcast the scores. On most runs it changes nothing."""
    leading = new.add("Shape", bias, end=-1)
    return new.add("Expand", q, new.add("Concat", leading, new.ints([1]), axis=0))


def _zero_nan_rows(new: Builder, result: str, v: str) -> str:
    """The result as if rows of weights that are NaN had been 0.

    Such a row gives 0 @ v. A NaN in any other row comes from a column of v that is not finite,
    and there 0 @ v is NaN too.
    """
    zeros = weighted_by_zero(new, v)
    return new.add("Where", new.add("IsNaN", result), zeros, result)


def weighted_by_zero(new: Builder, v: str) -> str:
    """One row of 0 @ v."""
    return new.add("ReduceSum", new.add("Mul", v, new.constant(0, FLOAT32)), new.ints([-2]))


def _shape(graph: Graph, value: str) -> Shape:
    return graph.spec(value).shape or ()
