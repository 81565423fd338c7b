"""Arithmetic and activations, alone or fused into a formula."""

from flowrt.backends.cpu.lowerings.formulas import FORMULA_OPS, as_formula
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.kernels.pointwise import elementwise
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.specs import MAX_CONTENT


@lowering(*FORMULA_OPS)
def formula(site: Site) -> Lowered:
    found = as_formula(site.graph, site.node)
    if found is None:
        site.require_float32(*range(site.node.op == "Where", len(site.node.inputs)))
        raise Refusal("the vector kernel does not take its attributes or operands")
    types = [site.graph.spec(value).dtype or FLOAT32 for value in found.inputs]
    program = assemble(found.terms, types)
    size = site.graph.spec(site.node.outputs[0]).size
    return Lowered(
        lambda tape, *inputs: elementwise.evaluate(tape, program, inputs),
        found.inputs,
        free=len(found.terms) == 1 and isinstance(size, int) and size <= MAX_CONTENT,
        kind=repr((found.terms, types)),
    )
