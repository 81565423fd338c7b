"""Rewrites that only suit the CPU: they save passes over memory, and waits between threads."""

from dataclasses import replace

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import FORMULA_OPS, Formula, as_formula
from flowrt.backends.cpu.lowerings.trees import split_tree_ensemble
from flowrt.backends.cpu.rewrites import (
    blocks,
    cached_attention,
    causal_conv,
    integer_conv,
    qdq,
    quantized,
)
from flowrt.backends.cpu.rewrites.attention import fuse_nan_guard
from flowrt.backends.cpu.rewrites.depthwise import fuse_expansion
from flowrt.backends.cpu.rewrites.joining import (
    join_block_linears,
    join_linears,
    join_quantized_linears,
)
from flowrt.backends.cpu.rewrites.subnormals import flush_subnormal_bias
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import all_float32, producer, sole_consumer
from flowrt.passes.rules import epilogues
from flowrt.passes.rules.epilogues import BIAS, LINEAR, RESIDUAL, column_count, is_row, sole_source
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.simd.kernels.pointwise.activation import BY_OPERATOR
from flowrt_kernels.sizes import Dim

_MOST_TERMS = 24
# The rules that come before `fuse_elementwise` must still see their own operators.
_CHAINED_OPS = set(FORMULA_OPS).difference(*(earlier.roots for earlier in qdq.AFTER_EPILOGUES))


@rule("Reshape")
def unflatten_linear(graph: Graph, node: Node) -> Proposal:
    """Gemm needs a matrix, so exporters flatten the leading axes round it. Linear does not."""
    linear = sole_source(graph, node.inputs[0], node)
    flatten = producer(graph, linear.inputs[0], "Reshape", "Flatten") if linear else None
    if linear is None or flatten is None or linear.op != LINEAR or linear.input(RESIDUAL):
        return None
    x, result = graph.spec(flatten.inputs[0]).shape, graph.spec(node.outputs[0]).shape
    if not x or x[-1] != _depth(graph, linear) or result != (*x[:-1], column_count(graph, linear)):
        return None
    if linear.input(BIAS) and not is_row(graph, linear.inputs[BIAS], result[-1], len(x)):
        return None
    build = Builder(graph, linear)
    whole = build.add(LINEAR, flatten.inputs[0], *linear.inputs[1:], **linear.attributes)
    return build.replace([linear, node], whole)


@rule("Gemm")
def open_scaled_gemm(graph: Graph, node: Node) -> Proposal:
    """With its factors and its transpose as nodes of their own, the product can be packed."""
    alpha, beta, turns = map(node.attribute, ("alpha", "beta", "transA"))
    x, w, addend = node.inputs[0], node.inputs[1], node.input(2)
    if (alpha == beta == 1 and not turns) or w not in graph.constants or graph.spec(x).rank != 2:
        return None
    shape = graph.spec(node.outputs[0]).shape
    if not all_float32(graph, node.inputs) or (addend and not _broadcasts(graph, addend, shape)):
        return None
    build = Builder(graph, node)

    def scaled(value: str, factor: float) -> str:
        return value if factor == 1 else build.add("Mul", value, build.constant(factor, FLOAT32))

    x = build.add("Transpose", x) if turns else x
    product = build.add("Gemm", x, w, transB=node.attribute("transB"))
    y = scaled(product, alpha)
    y = build.add("Add", y, scaled(addend, beta)) if addend and beta else y
    return build.replace([node], y, main=product)


@rule("BatchNormalization")
def open_batch_norm(graph: Graph, node: Node) -> Proposal:
    """With no convolution to fold into, it is arithmetic, which joins the activation after it."""
    shape, weights = graph.spec(node.inputs[0]).shape, [*map(graph.constants.get, node.inputs[1:])]
    if len(node.outputs) > 1 or node.attributes.get("training_mode") or len(shape or ()) < 2:
        return None
    constants = [w for w in weights if w is not None and shape and w.shape == shape[1:2]]
    if shape is None or len(constants) != 4 or not all_float32(graph, node.inputs):
        return None
    per_channel = (-1, *[1] * (len(shape) - 2))
    scale, bias, mean, variance = (w.read().reshape(per_channel) for w in constants)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance.astype(np.float64) + node.attribute("epsilon"))
    build = Builder(graph, node)
    y = build.add("Sub", node.inputs[0], build.constant(mean))
    y = build.add("Mul", y, build.constant(gain, FLOAT32))
    return build.replace([node], build.add("Add", y, build.constant(bias)))


# A product takes in only the activations that have a vector kernel.
fuse_activation = replace(epilogues.fuse_activation, roots=frozenset(BY_OPERATOR))


@rule(*FORMULA_OPS)
def fuse_elementwise(graph: Graph, node: Node) -> Proposal:
    """A chain of elementwise nodes becomes one pass, whose steps work on a block in cache."""
    outer = as_formula(graph, node)
    shape = graph.spec(node.outputs[0]).shape
    for value in outer.inputs if outer and shape is not None else ():
        source = sole_source(graph, value, node)
        # A smaller result would be computed again for each element that it is broadcast to.
        inner = as_formula(graph, source) if source and graph.spec(value).shape == shape else None
        if source and inner and outer and len(inner.terms) + len(outer.terms) <= _MOST_TERMS:
            return _fused_onwards(graph, [source, node], _substituted(outer, value, inner))
    return None


def _fused_onwards(graph: Graph, chain: list[Node], formula: Formula) -> Proposal:
    """Take in the readers that add only weights, which spares a long chain an edit for each."""
    while reader := sole_consumer(graph, value := chain[-1].outputs[0], *_CHAINED_OPS):
        outer = as_formula(graph, reader)
        if (
            outer is None
            or value in graph.outputs
            or {v for v in outer.inputs if v not in graph.constants} != {value}
            or graph.spec(reader.outputs[0]).shape != graph.spec(value).shape
            or len(formula.terms) + len(outer.terms) > _MOST_TERMS
        ):
            break
        chain, formula = [*chain, reader], _substituted(outer, value, formula)
    build = Builder(graph, chain[-1])
    fused = build.add("flowrt.Elementwise", *formula.inputs, terms=formula.terms)
    return build.replace(chain, fused)


# The CPU's rewrites, in order. The rules of a stage run together until none applies.
STAGES = (
    qdq.TO_CODES,
    qdq.TO_FLOATS,
    cached_attention.TRANSLATIONS,
    (
        integer_conv.standardize_qlinear_conv,
        integer_conv.make_quantized_conv,
        integer_conv.fuse_filter_bias,
        integer_conv.fuse_quantized_residual,
        integer_conv.fuse_clip_of_codes,
    ),
    (
        quantized.open_dynamic_product,
        quantized.open_integer_product,
        split_tree_ensemble,
        open_scaled_gemm,
        causal_conv.open_causal_conv,
    ),
    (fuse_nan_guard, blocks.make_block_linear, blocks.decode_bnb4_weights, epilogues.fuse_bias),
    (cached_attention.fuse_cache, cached_attention.keep_cache_float16),
    (join_block_linears,),
    (quantized.make_quantized_linear, epilogues.make_linear, unflatten_linear, open_batch_norm),
    (epilogues.fuse_bias, epilogues.fuse_residual, fuse_activation),
    (
        *qdq.AFTER_EPILOGUES,
        join_linears,
        join_quantized_linears,
        fuse_elementwise,
        flush_subnormal_bias,
    ),
    (fuse_expansion, integer_conv.pass_unsigned_codes),
)
INT8_STAGE = (epilogues.make_linear, quantized.make_int8_linear, blocks.round_block_rows)
"""What `precision="int8"` adds, at any level of optimization."""
NOT_STRICT = frozenset({flush_subnormal_bias.name})
"""The rewrites that `strict_math` turns off."""


def _broadcasts(graph: Graph, value: str, shape: tuple[Dim, ...] | None) -> bool:
    own = graph.spec(value).shape
    if own is None or shape is None or len(own) > len(shape):
        return False
    return all(dim in (1, size) for dim, size in zip(own[::-1], shape[::-1], strict=False))


def _depth(graph: Graph, linear: Node) -> int:
    return graph.constants[linear.inputs[1]].shape[1 if linear.attribute("transposed") else 0]


def _substituted(outer: Formula, value: str, inner: Formula) -> Formula:
    """`outer`, with `inner` in the place of its input `value`."""
    inputs = tuple(dict.fromkeys(v for v in inner.inputs + outer.inputs if v != value))
    is_renumbered = inputs != inner.inputs
    terms: list[Term] = [] if is_renumbered else [*inner.terms]
    for formula in (inner, outer) if is_renumbered else (outer,):
        start = len(inputs) + len(terms)
        places = [start - 1 if v == value else inputs.index(v) for v in formula.inputs]
        places += range(start, start + len(formula.terms))
        terms += [t._replace(operands=tuple(places[i] for i in t.operands)) for t in formula.terms]
    return Formula(inputs, tuple(terms))
